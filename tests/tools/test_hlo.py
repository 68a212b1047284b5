"""HLO and StableHLO dumps, as XLA's own parsers and compiler take them."""

import numpy
import pytest
import torch
import torch.nn.functional as F

import quickmatch
from quickmatch import dump
from support import graphs_run, jax_on_cpu


def attention_step(q, k):
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    out = F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
    return [out, *torch.autograd.grad(out.square().sum(), [q, k])]


def convolution_step(x, w):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    out = F.max_pool2d(F.conv2d(x, w, stride=(2, 1), padding=1, dilation=(1, 2), groups=2), 3, 2, 1)
    return [out, *torch.autograd.grad(out.square().sum(), [x, w])]


def movements(x, y):
    written = x.clone()
    written[1:3, ::2] = y[:2, :3]
    written[0] = y[1]
    picked = x[y.argmax(1) % 4]
    added = x.index_add(1, y[0].argmax()[None], y[:, :1])
    return [written, picked, added, x.flip(0).t().cumsum(1), x.view(torch.int16), F.pad(y, (1, 2))]


def arithmetic(x, y):
    whole = (x * 50).to(torch.int32)
    limits = torch.where(x > 0, -torch.inf, torch.finfo(torch.float32).max)
    return [F.gelu(x), x.double().erf(), (3 * y).trunc(), whole >> 2, whole.byte() >> 1, limits]


def assignment(x, y):
    return quickmatch.ops.linear_sum_assignment(x * y)


PROGRAMS = {
    attention_step: [(2, 4, 5, 8), (2, 2, 5, 8)],
    convolution_step: [(2, 4, 9, 8), (6, 2, 3, 2)],
    movements: [(4, 6), (4, 6)],
    arithmetic: [(7,), (7,)],
    assignment: [(4, 6), (4, 6)],
}


def run_in_jax(dialect, text, inputs):
    jax = jax_on_cpu()
    from jaxlib import _jax, xla_client

    if dialect == "hlo":
        proto = xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
        text = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
    device = jax.devices()[0]
    program = device.client.compile_and_load(text, [device], xla_client.CompileOptions())
    with jax.enable_x64(True):
        results = program.execute([jax.device_put(x.numpy()) for x in inputs])
    return [torch.from_numpy(numpy.array(result)) for result in results]


@pytest.mark.parametrize("dialect", ["hlo", "stablehlo"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_dump_parses_and_computes_what_eager_does(program, dialect):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in PROGRAMS[program]]
    before = graphs_run()
    text = getattr(dump, dialect)(program(*quickmatch.placeholders_like(inputs)))
    assert graphs_run() == before and "custom" not in text
    expected = [each.detach() for each in program(*inputs)]
    torch.testing.assert_close(run_in_jax(dialect, text, inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dialect", ["hlo", "stablehlo"])
def test_xla_draws_the_numbers_that_the_device_does(dialect):
    drawn = [torch.rand(50, device="xla"), torch.randint(1 << 40, (9,), device="xla")]
    from_text = run_in_jax(dialect, getattr(dump, dialect)(drawn), [])
    torch.testing.assert_close(from_text, [each.cpu() for each in drawn], rtol=0, atol=0)


def test_a_fallback_is_a_custom_call_with_its_name():
    jax_on_cpu()
    from jax.interpreters import mlir
    from jaxlib import xla_client

    values = torch.linalg.eigvalsh(quickmatch.placeholder((3, 3))) + 1
    parsed = xla_client.hlo.hlo_module_from_text(dump.hlo(values)).to_string()
    assert 'custom_call_target="aten::_linalg_eigh"' in parsed
    with mlir.make_ir_context():
        assert "aten::_linalg_eigh" in str(mlir.ir.Module.parse(dump.stablehlo(values)))


def test_torch_xla_has_both_dumps():
    import torch_xla
    import torch_xla.core.xla_model as xm

    total = quickmatch.placeholder((32, 32)) + 1.0
    assert "f32[32,32]{1,0} add(" in torch_xla._XLAC._get_xla_tensors_hlo([total])
    assert torch_xla._XLAC._get_xla_tensors_hlo(total) == dump.hlo([total])
    assert xm.get_stablehlo([total]) == dump.stablehlo(total)
    assert "stablehlo.add" in xm.get_stablehlo()
