"""Exports whose batch sizes and lengths are left open, and PyTorch/XLA's functions for export."""

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.export import Dim

import quickmatch
from support import jax_on_cpu
from torch_xla import stablehlo
from torch_xla.core import xla_model
from torch_xla.experimental.scan import scan

SHAPES = [(1, 1), (2, 8), (5, 33)]
BOTH = {0: Dim("batch"), 1: Dim("length", max=64)}


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def exported(model, example, path, dimensions=BOTH):
    jax_on_cpu()
    quickmatch.export(model.eval(), example, path, dynamic_shapes=(dimensions,))
    return quickmatch.Exported.load(path).to_jax()


def assert_same(function, model, x):
    actual = torch.from_numpy(numpy.array(function(x.numpy())[0]))
    torch.testing.assert_close(actual, model(x).detach(), rtol=1e-4, atol=2e-4)


def test_a_language_model_runs_in_jax_at_any_batch_size_and_length(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_key_value_heads": 2}
    config = hf.LlamaConfig(vocab_size=50, num_hidden_layers=2, num_attention_heads=4, **sizes)
    model = Function(lambda x, lm: lm(x, use_cache=False).logits, hf.LlamaForCausalLM(config))
    function = exported(model, torch.zeros(3, 4, dtype=torch.int64), tmp_path)
    for shape in SHAPES:
        assert_same(function, model, torch.randint(50, shape))
    with pytest.raises(IndexError):
        function(numpy.full((2, 3), 50))
    with pytest.raises(ValueError, match="d1 is 65, not from 1 to 64"):
        function(numpy.zeros((2, 65), numpy.int64))


PROGRAMS = {
    "means": lambda x: x.mean((0, 1)) + x.var(1, correction=0).sum() / x.shape[1] ** 0.5,
    "running sums": lambda x: x.cumsum(1).flip(1),
    "joins": lambda x: F.pad(torch.cat([x, x[:, -1:]], 1), (0, 0, 2, 1)).flatten(1),
    "positions": lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
    "sorts": lambda x: x.sort(1).values.gather(1, x.argmax(1, keepdim=True)),
    "squares": lambda x: (x @ x.mT).tril().softmax(-1).view(len(x.shape) // 3, -1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_sizes_that_a_program_computes_with_stay_dynamic(name, tmp_path):
    model = Function(PROGRAMS[name])
    function = exported(model, torch.zeros(3, 4, 6), tmp_path)
    for shape in SHAPES:
        assert_same(function, model, torch.randn(*shape, 6))


def test_a_convolutional_network_takes_any_batch(tmp_path):
    layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()
    model = Function(lambda x, net: net(x), nn.Sequential(*layers))
    function = exported(model, torch.zeros(2, 3, 9, 9), tmp_path, {0: Dim("batch")})
    for batch in (1, 4):
        assert_same(function, model, torch.randn(batch, 3, 9, 9))


def test_a_size_that_is_rounded_is_right_or_refused(tmp_path):
    model = Function(lambda x: x[:, ::2].mean(1))
    try:
        function = exported(model, torch.zeros(3, 9), tmp_path, {1: Dim.DYNAMIC})
    except NotImplementedError as error:
        assert "cannot export with dynamic dimensions" in str(error)
    else:
        for length in (10, 11):
            assert_same(function, model, torch.randn(3, length))


def test_a_loop_is_exported_as_one(tmp_path):
    jax_on_cpu()
    sums = lambda x: scan(lambda total, row: (total + row, total + row), x[0] * 0, x)[1]  # noqa: E731
    result = quickmatch.export(sums, torch.zeros(20, 2), tmp_path)
    assert "stablehlo.while" in result.stablehlo
    assert_same(result.to_jax(), lambda x: x.cumsum(0), torch.randn(20, 2))


def test_torch_xlas_functions_save_load_and_give_bytecode(tmp_path):
    jax_on_cpu()
    model, x = nn.Linear(5, 2), torch.randn(7, 5)
    program = torch.export.export(model, (torch.ones(3, 5),), dynamic_shapes=({0: Dim("batch")},))
    stablehlo.save_as_stablehlo(program, tmp_path / "dynamic")
    stablehlo.save_torch_model_as_stablehlo(model, (x,), tmp_path / "fixed")
    for name, shape in (("dynamic", "?x5"), ("fixed", "7x5")):
        loaded = stablehlo.StableHLOGraphModule.load(tmp_path / name)
        assert shape in loaded.get_stablehlo_text()
        assert loaded.get_stablehlo_bytecode().startswith(b"ML\xefR")
        torch.testing.assert_close(loaded(x), model(x).detach())
    options = stablehlo.StableHLOExportOptions(override_tracing_arguments=(x,), save_weights=False)
    stablehlo.save_as_stablehlo(program, tmp_path / "bare", options)
    bare = quickmatch.Exported.load(tmp_path / "bare")
    assert not bare.weights and bare.results[0].shape == (7, 2)
    assert xla_model.get_stablehlo_bytecode([x.to("xla") + 1]).startswith(b"ML\xefR")
