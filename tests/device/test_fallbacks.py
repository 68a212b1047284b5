"""Operators without a lowering, custom operators, and the modes that watch them."""

from functools import partial

import pytest
import torch

import quickmatch
from support import assert_as_eager, count, graphs_run, run_script, script_output


def test_a_fallback_does_not_break_the_graph_and_is_counted():
    x = torch.randn(3, 8).to("xla")
    quickmatch.metrics.clear()
    result = (torch.fft.rfft(x * 2).abs().sort().values + 1).cpu()
    assert graphs_run() == 1
    assert quickmatch.metrics.library_calls()["aten::_fft_r2c"] == 1
    torch.testing.assert_close(result, torch.fft.rfft(x.cpu() * 2).abs().sort().values + 1)


def test_results_have_eagers_strides():
    def program(device):
        results = torch.linalg.qr(torch.randn(2, 4, 3).to(device))
        return tuple(results), [result.stride() for result in results]

    assert_as_eager(program)


def test_shapes_that_depend_on_data_are_never_remembered():
    def program(device):
        results = []
        for limit in (1, 3, 0):
            x = torch.tensor([2, 0, 2, 1], device=device) + 0
            results += [x[x < limit], (x < limit).nonzero(), x.clamp(max=limit).unique()]
            results += [torch.equal(x, x.clamp(max=limit)), x.repeat_interleave(x + limit)]
        return results

    assert_as_eager(program)


def test_types_that_the_compiler_lacks_are_carried():
    def program(device):
        x = torch.randn(4, 3).to(device)
        narrow = x.to(torch.float8_e4m3fn)
        narrow[1] = narrow[0]
        return narrow.t().float(), torch.polar(x.abs(), x).sum(0) * (2 + 1j)

    assert_as_eager(program)


@torch.library.custom_op(
    "quickmatch_tests::running_total", mutates_args=["total"], device_types="cpu"
)
def running_total(x: torch.Tensor, total: torch.Tensor, scale: float) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError("not a number")
    total.add_(x.sum())
    return torch.from_numpy(x.numpy() * scale) + torch.zeros(x.shape)


@running_total.register_fake
def _(x, total, scale):
    return torch.empty_like(x)


@torch.library.custom_op("quickmatch_tests::positives", mutates_args=[], device_types="cpu")
def positives(x: torch.Tensor) -> list[torch.Tensor]:
    return [x[x > 0], x.max()]


@torch.library.custom_op("quickmatch_tests::cube", mutates_args=[], device_types="cpu")
def cube(x: torch.Tensor) -> torch.Tensor:
    return (x.to("xla") ** 3).cpu()


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda context, grad: 3 * grad * context.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_operator_with_a_fake_kernel_joins_the_graph():
    x, total = torch.ones(3).to("xla"), torch.zeros(2).to("xla")
    quickmatch.metrics.clear()
    with torch.device("xla"), torch.autocast("cpu"):
        result = running_total(running_total(x + 1, total[1], 2.0), total[1], 3.0) + 1
        assert (result.tolist(), total.tolist(), graphs_run()) == ([13, 13, 13], [0, 18], 1)


def test_a_custom_operator_without_one_runs_at_once():
    assert_as_eager(lambda d: [positives(torch.arange(4.0, device=d) - k) for k in range(3)])


def test_a_custom_operator_may_have_a_gradient_and_use_the_device():
    def program(device):
        x = torch.arange(3.0).to(device).requires_grad_()
        result = cube(x + 1).sum()
        result.backward()
        return result, x.grad

    assert_as_eager(program)


def test_a_custom_operators_exception_is_raised_at_the_flush():
    total = torch.zeros(()).to("xla")
    result = running_total(torch.full((2,), torch.nan, device="xla"), total, 1.0)
    with pytest.raises(ValueError, match="not a number"):
        quickmatch.sync()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not a number"):
            result.cpu()
    assert total.item() == 0


def test_a_custom_operator_may_be_defined_again():
    for factor in (2, 3):
        with torch.library._scoped_library("quickmatch_scoped", "FRAGMENT") as library:
            library.define("repeat(Tensor x) -> Tensor")
            library.impl(
                "repeat", lambda x, factor=factor: x.repeat(factor), "CompositeExplicitAutograd"
            )
            library.define("grow(Tensor x) -> Tensor")
            for key in ("CPU", "Meta"):
                library.impl("grow", lambda x, factor=factor: x.repeat(factor), key)
            x = torch.ones(1, device="xla")
            assert torch.ops.quickmatch_scoped.grow(x).tolist() == [1] * factor
            assert torch.ops.quickmatch_scoped.repeat(x).tolist() == [1] * factor


def test_the_strict_mode_refuses_fallbacks_by_name():
    x = torch.ones(4, device="xla")
    with quickmatch.mode("strict"):
        assert (x + 1).sum().item() == 8
        for name, call in {"_fft_r2c": torch.fft.rfft, "nonzero": torch.nonzero}.items():
            with pytest.raises(RuntimeError, match=f"aten::{name} would be a fallback"):
                call(x)


def test_the_reference_mode_compiles_only_random_numbers():
    torch.manual_seed(1)
    compiled = (torch.rand(5, device="xla") * 2).cpu()
    with quickmatch.mode("reference"):
        quickmatch.metrics.clear()
        torch.manual_seed(1)
        assert torch.equal((torch.rand(5, device="xla") * 2).cpu(), compiled)
    assert list(quickmatch.metrics.library_calls()) == ["aten::mul"]


def test_the_checking_mode_passes_a_training_step():
    def program(device):
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).to(device)
        layer(torch.randn(2, 5, 8).to(device)).tanh().sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
        return list(layer.parameters())

    with quickmatch.mode("check"):
        assert_as_eager(program)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_the_checking_mode_names_the_first_operation_that_disagrees():
    with torch.library._scoped_library("aten", "IMPL") as library, quickmatch.mode("check"):
        library.impl("tanh", torch.sin, "CPU")
        result = (torch.arange(4.0, device="xla") + 1).tanh() * 2
        with pytest.raises(RuntimeError, match=r"aten::tanh \(call 3 of 4\) disagrees"):
            quickmatch.sync()
    torch.testing.assert_close(result.cpu(), torch.arange(1.0, 5.0).sin() * 2)


def test_settings_choose_the_mode_and_dump_each_new_graph(tmp_path):
    source = """
        import torch, quickmatch
        for _ in range(2):
            torch.ones(3).to("xla").exp().cpu()
        print(quickmatch._C.get_mode())
    """
    assert (
        script_output(source, QUICKMATCH_MODE="strict", QUICKMATCH_DUMP=str(tmp_path)) == "strict"
    )
    (dump,) = tmp_path.glob("graph-*")
    assert "exp" in dump.read_text()


def test_a_bad_setting_is_refused_with_the_good_ones():
    error = run_script("import quickmatch", QUICKMATCH_MODE="fast").stderr
    assert "QUICKMATCH_MODE is 'fast', but must be compile, strict, reference or check" in error


@pytest.mark.parametrize("fill", [partial(torch.arange, 6), partial(torch.linspace, 0, 1, 6)])
def test_a_range_fills_an_out_tensor_of_another_shape_as_it_is(fill):
    def program(device):
        board = torch.full((3, 4), -1.0, device=device)
        return board, fill(out=board[:, :2])

    assert_as_eager(program)


@pytest.mark.parametrize("test", [torch.any, torch.all, torch.signbit, torch.isposinf])
def test_some_bool_results_refuse_a_float_out_tensor(test):
    with pytest.raises(RuntimeError, match=r"[Bb]ool"):
        test(torch.ones(2, device="xla"), out=torch.empty(0, device="xla"))


def test_a_comparison_takes_a_float_out_tensor():
    x = torch.arange(3.0)
    assert_as_eager(lambda device: torch.gt(x.to(device), 1, out=torch.empty(3, device=device)))


def test_solvers_that_take_pivots_never_run_on_dummy_ones():
    def program(device):
        matrix = (torch.randn(5, 5) / 4 + torch.eye(5)).to(device)
        right = torch.randn(5, 5).to(device)
        ldl, lu = torch.linalg.ldl_factor(matrix + matrix.T), torch.linalg.lu_factor(matrix)
        solutions = torch.linalg.ldl_solve(*ldl, right), torch.linalg.lu_solve(*lu, right)
        return solutions, torch.lu_unpack(*lu)

    assert_as_eager(program)


def test_a_fallback_that_overwrites_a_new_tensor_needs_no_kernel_to_clear_it():
    x = torch.randn(300, 200)
    on_device = x.to("xla")
    quickmatch.metrics.clear()
    assert torch.equal(on_device.t().cfloat().cpu(), x.t().cfloat())
    assert (graphs_run(), count("KernelCycles")) == (1, 0)


def test_a_fallbacks_large_result_is_not_copied_wherever_it_ends_in_a_page():
    for extra in range(0, 4000, 50):
        x = torch.rand(100_000 + extra).to("xla")
        before = torch.xla.memory_allocated()
        torch.xla.reset_peak_memory_stats()
        result = torch.special.i0e(x)
        quickmatch.sync()
        assert torch.xla.max_memory_allocated() - before < 1.5 * result.nbytes
        del result


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int16", "int64", "uint64", "float16", "bfloat16", "float64"]
)
def test_an_item_has_eagers_value_and_python_type(name):
    for number in (0, 1, 101):
        x = torch.tensor(number).to(getattr(torch, name))
        assert repr(x.to("xla").clone().item()) == repr(x.item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_fallback_that_writes_to_most_of_a_storage_keeps_the_rest(dtype):
    def program(device):
        x, results = torch.randn(40, 6, 2, dtype=dtype).to(device), []
        for start in (1, 1, 3, 7):  # the offset is compiled in at first, and then varies
            part = x[start : start + 30, :, 1]
            part.acos_() if dtype.is_complex else part.digamma_()
            results.append(x.cpu().clone())
        return results

    assert_as_eager(program, rtol=0, atol=0)
