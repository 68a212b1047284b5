"""The smaller names of PyTorch/XLA, each with its value."""

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu
from support import script_output
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch_xla.experimental.callback import on_ready_event
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear
from torch_xla.utils import dlpack


def test_a_bare_import_has_the_submodules_and_the_process_group_but_starts_nothing():
    source = """
        import sys, torch, torch_xla, quickmatch
        print(torch_xla.experimental.gru.GRU is torch.nn.GRU, hasattr(torch_xla, "stablehlo"))
        print(quickmatch.backends.is_started())
        torch.distributed.init_process_group("xla", init_method="xla://")
        print(torch.distributed.get_world_size())
    """
    assert script_output(source).split() == ["True", "True", "False", "1"]


def test_graphs_are_counted_for_a_function_however_often_it_is_wrapped():
    def halve(t):
        return t / 2

    for _ in range(2):
        torch_xla.compile(halve, max_different_graphs=1)(torch.ones(2, device="xla"))
    with pytest.raises(RuntimeError, match="halve has recorded more different graphs"):
        torch_xla.compile(halve, max_different_graphs=1)(torch.ones(3, device="xla"))


def test_the_runtime_describes_itself(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.7")
    assert xr.global_runtime_device_attributes() == [{"name": "CPU:0"}]
    assert (xr.get_master_ip(), xm.xla_device_kind()) == ("127.0.0.7", "cpu")
    for precision in ("default", "high", "highest"):
        torch_xla.backends.set_mat_mul_precision(precision)
        assert torch_xla.backends.get_mat_mul_precision() == precision


def test_zero_accumulates_half_gradients_in_float32():
    weight = torch.zeros(4, dtype=torch.bfloat16, device="xla", requires_grad=True)
    options = {"use_grad_acc_hook": True, "higher_cc_precision": True, "grad_clipping": False}
    optimizer = ZeroRedundancyOptimizer([weight], torch.optim.SGD, lr=1, **options)
    for slope in (256, 1, 1):  # in bfloat16, 256 + 1 is 256
        (weight * slope).sum().backward()
    optimizer.step()
    assert weight.tolist() == [-258] * 4


@pytest.mark.parametrize("options", [{}, {"block_size": 4}, {"quantize_activation": True}])
def test_a_quantized_layer_is_close_to_its_float_weights(options):
    torch.manual_seed(0)
    layer, x = XlaQuantizedLinear(8, 3, **options), torch.randn(2, 5, 8)
    levels = torch.randint(-8, 8, layer.weight.shape, dtype=torch.int8)
    scale, zero = torch.rand(2, *layer.weight_scaler.shape) / 8
    layer.load_quantized_weight(levels, scale, zero)
    by_input = levels if "block_size" in options else levels.T[None]
    weight = (by_input * scale[..., None, :] - zero[..., None, :]).flatten(0, 1)
    tolerance = 0.03 if "quantize_activation" in options else 1e-5
    actual = layer.to("xla")(x.to("xla")).cpu()
    torch.testing.assert_close(actual, x @ weight, rtol=0, atol=tolerance)


def test_capsules_and_callbacks():
    x = torch.arange(3.0, device="xla") + 1
    assert on_ready_event(x).wait(30)
    torch.from_dlpack(dlpack.to_dlpack(x))[0] = 7
    assert x.tolist() == dlpack.from_dlpack(dlpack.to_dlpack(x)).tolist() == [7, 2, 3]


def test_the_conveniences(monkeypatch, capsys):
    monkeypatch.setenv("SOME_FLAG", "0")
    assert xu.getenv_as("SOME_FLAG", bool) is False and xu.getenv_as("NO_FLAG", int, 3) == 3
    assert not xu.check_env_flag("SOME_FLAG") and xu.check_env_flag("NO_FLAG", "true")
    seen, nest, is_int = [], {"a": (1, "b"), "c": [2]}, lambda each: isinstance(each, int)
    xu.for_each_instance(nest, is_int, seen.append)
    assert seen == [1, 2] and xu.as_list(1) == [1]
    assert xu.for_each_instance_rewrite(nest, is_int, str) == {"a": ("1", "b"), "c": ["2"]}
    pairs = list(xu.FnDataGenerator(torch.sum, 2, torch.ones, dims=[3], count=4))
    assert [target.item() for _, target in pairs] == [6] * 4
    with xu.TimedScope("took ", xu.get_print_fn(True)):
        pass
    assert capsys.readouterr().err.startswith("took 0.")
