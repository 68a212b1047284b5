"""Stock architectures at small sizes, forward and backward, against eager."""

import copy

import pytest
import timm
import torch
import torchvision.models as vision
import transformers as hf
from torch import nn

import quickmatch  # noqa: F401

WORDS = 99
STACK = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
ENCODER = {**STACK, "num_attention_heads": 4, "vocab_size": WORDS}
DECODER = {**ENCODER, "num_key_value_heads": 2, "use_cache": False}
SEQ2SEQ = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
SPECIAL_WORDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def pictures(size=64):
    return torch.randn(3, 3, size, size)


def words(length=11):
    return torch.randint(3, WORDS, (3, length))


def padded_words():
    mask = torch.arange(11) < torch.tensor([[11], [7], [4]])
    return {"input_ids": words(), "attention_mask": mask.long()}


def from_torchvision(build, **options):
    return build(num_classes=10, **options), {"x": pictures()}


def from_timm(name, **options):
    return timm.create_model(name, num_classes=10, **options), {"x": pictures()}


def detr():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    config = hf.DetrConfig(backbone_config=backbone, num_queries=7, num_labels=5, **SEQ2SEQ)
    return hf.DetrForObjectDetection(config), {"pixel_values": pictures()}


def whisper():
    sizes = {"num_mel_bins": 10, "max_source_positions": 15, "max_target_positions": 16}
    config = hf.WhisperConfig(
        vocab_size=WORDS, decoder_start_token_id=1, **sizes, **SEQ2SEQ, **SPECIAL_WORDS
    )
    inputs = {"input_features": torch.randn(3, 10, 30), "decoder_input_ids": words(5)}
    return hf.WhisperForConditionalGeneration(config), inputs


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(mask_time_prob=0.0, **convolutions, **positions, **ENCODER)
    return hf.Wav2Vec2ForCTC(config), {"input_values": torch.randn(3, 200)}


def t5():
    config = hf.T5Config(vocab_size=WORDS, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    return hf.T5ForConditionalGeneration(config), {**padded_words(), "decoder_input_ids": words(5)}


def gpt2():
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=32, n_layer=2, n_head=4, **SPECIAL_WORDS)
    return hf.GPT2LMHeadModel(config), {"input_ids": words()}


ARCHITECTURES = {
    "resnet": lambda: from_torchvision(
        vision.ResNet, block=vision.resnet.BasicBlock, layers=[1, 1, 1, 1]
    ),
    "mobilenet_v3": lambda: from_torchvision(vision.mobilenet_v3_small, width_mult=0.5),
    "shufflenet": lambda: from_torchvision(vision.shufflenet_v2_x0_5),
    "densenet": lambda: from_torchvision(
        vision.DenseNet, growth_rate=8, block_config=(2, 3), num_init_features=16
    ),
    "squeezenet": lambda: from_torchvision(vision.squeezenet1_1),
    "vit": lambda: from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "convnext": lambda: from_timm(
        "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), ls_init_value=0.5
    ),
    "swin": lambda: from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=64,
        window_size=4,
        embed_dim=12,
        depths=(2, 2),
        num_heads=(2, 4),
    ),
    "efficientnet": lambda: from_timm("test_efficientnet"),
    "mlp_mixer": lambda: from_timm("mixer_s16_224", img_size=64),
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**ENCODER)), padded_words()),
    "gpt2": gpt2,
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), padded_words()),
    "mixtral": lambda: (
        hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **DECODER)),
        {"input_ids": words()},
    ),
    "mamba": lambda: (
        hf.MambaForCausalLM(
            hf.MambaConfig(vocab_size=WORDS, hidden_size=16, num_hidden_layers=2, use_cache=False)
        ),
        {"input_ids": words(6)},
    ),
    "t5": t5,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "detr": detr,
    "segformer": lambda: (
        hf.SegformerForSemanticSegmentation(
            hf.SegformerConfig(
                hidden_sizes=[8, 16, 20, 32], depths=[1] * 4, decoder_hidden_size=16, num_labels=5
            )
        ),
        {"pixel_values": pictures()},
    ),
    "lstm": lambda: (nn.LSTM(6, 10, 2, bidirectional=True), {"input": torch.randn(7, 3, 6)}),
}
QUICK = {"convnext", "llama", "lstm", "t5"}


def prepare(model):
    """Turns dropout off and batch statistics on, and moves biases and scales off 0 and 1."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.training = True
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def forward_and_backward(model, inputs, device, dtype=torch.float32):
    model = copy.deepcopy(model).to(device, dtype)
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    output = model(**{name: x.to(device) for name, x in inputs.items()})
    output = output if isinstance(output, torch.Tensor) else output[0]
    output.backward(torch.randn(output.shape, generator=torch.manual_seed(1)).to(output))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    statistics = {name: x for name, x in model.named_buffers() if "running" in name}
    results = {"output": output.detach(), **gradients, **statistics}
    assert {x.device.type for x in results.values()} == {device}
    return {name: x.cpu() for name, x in results.items()}


def disagreements(actual, expected):
    assert actual.keys() == expected.keys()
    # A gradient that is zero but for rounding, as of a bias before a norm, has no scale of its own.
    floor = 1e-3 * max(x.norm() for x in expected.values())
    errors = {key: (actual[key] - x).norm() / max(x.norm(), floor) for key, x in expected.items()}
    return {key: float(error) for key, error in errors.items() if not error < 1e-3}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in ARCHITECTURES]
)
def test_outputs_and_gradients_match_eager(name):
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    actual = forward_and_backward(prepare(model), inputs, "xla")
    if disagreements(actual, forward_and_backward(model, inputs, "cpu")):
        # Eager's own rounding can put a ReLU's input on the wrong side of zero, which moves the
        # gradients by a percent. Then eager in float64 decides.
        assert not disagreements(actual, forward_and_backward(model, inputs, "cpu", torch.float64))
