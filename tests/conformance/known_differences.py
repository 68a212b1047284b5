"""Every check of the sweep that does not agree with eager, and why.

A pattern matches "entry check: message". An entry that is listed here counts as failed.
"""

from fnmatch import fnmatchcase

from quickmatch import backends

REASONS = {
    "PyTorch's Python code picks the accuracy by device: 'accurate' on the CPU, else 'compact'.": [
        "nn.functional.linear_cross_entropy.chunked*/*float16 *are not close*",
    ],
    "A tensor gives the start. PyTorch's tracing knows a small one's value only on the CPU.": [
        "narrow/traced * traced as None*",
    ],
    "Eager's result is channels-last only if it is large enough for oneDNN. Ours always is.": [
        "nn.functional.conv_transpose3d/traced channels-last *",
    ],
    "Eager's kernel is wrong: called directly, it assumes that the last dimension is dense.": [
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu/* channels-last *",
    ],
    "Eager's kernel refuses a channels-last uint8 volume of over 255 elements. We pool it.": [
        "nn.functional.max_pool3d/uint8 channels-last *",
    ],
}
PLUGIN_REASONS = {
    "A float is out of the integer's range, for which C++ defines no result. XLA saturates.": [
        f"{name}/float* edges: *" for name in ("byte", "char", "short", "int", "long")
    ],
}


def is_known(failure):
    reasons = REASONS if backends.device_type() == "CPU" else REASONS | PLUGIN_REASONS
    return any(fnmatchcase(failure, each) for patterns in reasons.values() for each in patterns)
