"""The rest of what a device owes PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quickmatch
from support import assert_as_eager, count, graphs_run


def test_the_device_module():
    assert torch.get_device_module("xla") is torch.xla
    assert (torch.xla.is_available(), torch.xla.device_count()) == (True, 1)
    with torch.xla.device(torch.xla.current_device()):
        x = torch.ones(2, device="xla") + 1
    quickmatch.metrics.clear()
    torch.xla.synchronize()
    assert (graphs_run(), repr(x)) == (1, "tensor([2., 2.], device='xla:0')")
    with pytest.raises(ValueError, match="xla:1"):
        torch.xla.set_device(1)


def test_the_default_device():
    torch.set_default_device("xla")
    try:
        layer = nn.Linear(3, 2)
        results = [layer(torch.randn(4, 3)), torch.tensor([1, 2]), torch.arange(3).sort().values]
        assert all(result.is_xla and result.isfinite().all() for result in results)
    finally:
        torch.set_default_device(None)


def test_the_default_dtype_is_part_of_a_signature():
    for dtype in (torch.float32, torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        assert_as_eager(lambda device: torch.arange(4, device=device) / 3)


def test_scalars_promote_as_in_eager():
    def program(device):
        half, small = (
            torch.arange(6).to(device, torch.bfloat16),
            torch.full((3,), 100).to(device, torch.int8),
        )
        double = torch.tensor(0.1, dtype=torch.float64)
        return (
            half**2.0,
            half * double,
            half * double.to(device),
            small * 2,
            small.sum(),
            small * 0.5,
        )

    assert_as_eager(program)


def test_empty_and_zero_dimensional_tensors():
    def program(device):
        empty, single = torch.empty(2, 0, 3, device=device), torch.tensor(-2.0, device=device)
        return (
            empty.sum(1),
            (empty + 1).cumsum(0),
            empty.mT @ empty,
            single.softmax(0),
            single.cummin(0).indices,
        )

    assert_as_eager(program)


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    weight = model[1].weight = model[0].weight
    model(torch.tensor([1])).sum().backward()
    for device in ("xla", "cpu"):
        model.to(device)
        assert model[0].weight is weight and model[1].weight is weight
        assert weight.device.type == weight.grad.device.type == device


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_optimizers_and_gradient_clipping(kind, options):
    def program(device):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1, bias=False)).to(
            device
        )
        model[0].bias.requires_grad_(False)
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(6, 3).to(device)).sin().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=options.get("foreach"))
            optimizer.step()
        return model.state_dict()

    assert_as_eager(program)


def test_optimizers_default_to_foreach():
    from torch.optim.optimizer import _default_to_fused_or_foreach

    assert _default_to_fused_or_foreach([torch.ones(1, device="xla")], False) == (False, True)


def test_forward_and_backward_are_one_graph():
    x = torch.ones(3).to("xla").requires_grad_()
    quickmatch.metrics.clear()
    (x * x).sum().backward()
    assert (x.grad.tolist(), graphs_run()) == ([2, 2, 2], 1)
    assert torch.autograd.is_multithreading_enabled()


def test_gradients_cross_between_devices():
    def program(device):
        x = torch.randn(3, requires_grad=True)
        (x.exp().to(device).sin().cpu() * x).sum().backward()
        return x.grad

    assert_as_eager(program)


def test_hooks_may_read_values_in_both_passes():
    def program(device):
        model, seen = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device), []
        model[0].register_forward_hook(
            lambda module, inputs, output: seen.append(output.sum().item())
        )
        model[1].register_full_backward_hook(lambda module, grads, _: seen.append(grads[0].cpu()))
        model[2].weight.register_hook(lambda grad: grad * grad.max().item())
        model[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.cpu()))
        model(torch.randn(5, 3).to(device)).square().sum().backward()
        return torch.tensor(seen[0]), seen[1:], model[2].weight.grad

    assert_as_eager(program)


def test_double_backward():
    def program(device):
        model = nn.Sequential(
            nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3).eval(), nn.SiLU(), nn.LayerNorm(4)
        )
        x = torch.randn(2, 2, 5).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model.to(device)(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad, model[0].weight.grad

    assert_as_eager(program, atol=1e-3, rtol=1e-3)


def test_function_transforms():
    def program(device):
        weight, batch = torch.randn(3, 3).to(device), torch.randn(4, 3).to(device)

        def loss(weight, x):
            return (weight @ x).tanh()[1:].square().sum()

        return (
            torch.vmap(torch.func.grad(loss), (None, 0))(weight, batch),
            torch.func.hessian(loss, 1)(weight, batch[0]),
            torch.func.functionalize(lambda x: x.clone().t().add_(1))(batch),
        )

    assert_as_eager(program)


def test_inference_mode():
    def program(device):
        layer = nn.Linear(3, 3).to(device)
        with torch.inference_mode():
            result = layer(torch.randn(2, 3).to(device)).t()
            result[0].relu_()
            fallback = result.cummax(0).values
        return result, fallback, result.is_inference()

    assert_as_eager(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    expected = layer(x).softmax(1)
    with torch.autocast("xla", dtype=dtype):
        narrow = layer.to("xla")(x.to("xla"))
        wide = narrow.softmax(1)
        assert torch.addcmul(narrow, wide, narrow).dtype == torch.float32
    wide.square().sum().backward()
    assert (narrow.dtype, wide.dtype, layer.weight.grad.dtype) == (
        dtype,
        torch.float32,
        torch.float32,
    )
    torch.testing.assert_close(wide.cpu(), expected, atol=5e-3, rtol=0)


AUTOCAST_ON_THE_CPU = {
    "fft": lambda x: torch.fft.rfft(x).abs(),
    "solve": lambda x: torch.linalg.solve(x, x.float()),
    "svd": torch.linalg.svdvals,
    "quantile": lambda x: x.quantile(0.3),
    "stft": lambda x: x.stft(4, window=x[0], return_complex=True).abs(),
    "same padding": lambda x: nn.functional.conv1d(x, x[:, :, None].float(), padding="same"),
    "index_copy": lambda x: x.index_copy(0, x.new_ones(1).long(), x[:1].float()),
}


@pytest.mark.parametrize("name", AUTOCAST_ON_THE_CPU)
def test_autocast_has_the_rules_that_the_cpu_needs(name):
    def program(device):
        x = (torch.randint(4, (4, 4)) + 9 * torch.eye(4)).to(device, torch.bfloat16)
        with torch.autocast(device, torch.bfloat16):
            return AUTOCAST_ON_THE_CPU[name](x)

    assert_as_eager(program)


def test_autocast_takes_a_norm_in_float32_unless_told_otherwise():
    x = torch.full((2, 64), 2e4, dtype=torch.float16).to("xla")
    with torch.autocast("xla", torch.float16):
        assert x.norm(2, dim=1).tolist() == [16e4, 16e4]
        assert torch.linalg.vector_norm(x[0, :4], dtype=torch.float16).item() == 4e4


def test_a_gradient_scaler_skips_an_overflowing_step():
    def program(device):
        weight = nn.Parameter(torch.ones(2, device=device))
        optimizer, scaler = torch.optim.SGD([weight], lr=0.5), torch.amp.GradScaler(device)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, scaler.get_scale()

    assert_as_eager(program)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"attn_mask": torch.ones(5, 5).tril().bool()}, {"enable_gqa": True}],
)
def test_attention_stays_whole(options):
    def program(device):
        heads = 2 if "enable_gqa" in options else 4
        inputs = [torch.randn(2, h, 5, 8).to(device).requires_grad_() for h in (4, heads, heads)]
        moved = {k: v.to(device) if k == "attn_mask" else v for k, v in options.items()}
        result = F.scaled_dot_product_attention(*inputs, **moved)
        return result, torch.autograd.grad(result.square().sum(), inputs)

    quickmatch.metrics.clear()
    assert_as_eager(program)
    assert count("xla::_scaled_dot_product_flash_attention_for_cpu_backward") == 1


def test_operators_whose_composite_kernels_would_fail():
    def program(device):
        x = torch.randn(2, 3, 4, 4, 4).to(device)
        weight, bias = torch.randn(2, 3, 2, 2, 2).to(device), torch.randn(2).to(device)
        z, outs = torch.complex(x, x), (x.new_empty(0), x.new_empty(0, dtype=torch.int64))
        return (
            F.conv3d(x[0], weight, bias, dilation=(2, 1, 2)),
            F.group_norm(x, 3),
            z.conj_physical_(),
            tuple(torch.mode(x.round(), 1, out=outs)),
            torch._efficientzerotensor(3, device=device) + 1,
        )

    assert_as_eager(program)


def test_histc_takes_integers_as_on_cuda():
    counts = torch.histc(torch.tensor([0, 1, 1, 3], dtype=torch.int32, device="xla"), 4, 0, 3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 2, 0, 1])


def test_data_loader_workers():
    total = torch.zeros((), device="xla")
    data = torch.utils.data.TensorDataset(torch.arange(12.0))
    for _ in range(2):
        for (batch,) in torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, timeout=60):
            total += batch.to("xla", non_blocking=True).sum()
    assert total.item() == 132


def test_a_dispatch_mode_sees_each_call_once():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        product = torch.ones(2, 3, device="xla") @ torch.ones(3, 5, device="xla")
        result = product.cummax(0).values.cpu()
    assert (counter.get_total_flops(), result.sum().item()) == (60, 30)


def test_torch_compile_runs_without_inductor():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    expected = layer(x).relu().sum()
    (gradient,) = torch.autograd.grad(expected, layer.weight)
    layer.to("xla")
    result = torch.compile(lambda x: layer(x).relu().sum(), fullgraph=True)(x.to("xla"))
    result.backward()
    torch.testing.assert_close((result.cpu(), layer.weight.grad.cpu()), (expected, gradient))
