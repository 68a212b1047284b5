"""Loops and branches that stay in the graph. test_pjrt.py runs these on a plugin too."""

import contextlib
import copy
import signal

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils.checkpoint import checkpoint

import quickmatch
import torch_xla
from support import assert_as_eager, count, hidden, script_output
from torch_xla.experimental.assume_pure import PureModule, assume_pure
from torch_xla.experimental.fori_loop import fori_loop, while_loop
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers


def plain_scan(function, carry, xs):
    ys = []
    for x in xs:
        carry, y = function(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def scan_on(device):
    return plain_scan if device == "cpu" else scan


def leaves(device, *shapes):
    return [(torch.randn(shape) / 2).to(device).requires_grad_() for shape in shapes]


@contextlib.contextmanager
def one_graph():
    with torch_xla.compile(full_graph=True):
        yield


@pytest.mark.parametrize("length", [3, 40])
def test_a_scan_has_eagers_gradients_for_its_carry_its_inputs_and_its_closure(length):
    def program(device):
        inputs = start, xs, weight, _ = leaves(device, (2, 5), (length, 2, 5), (5, 5), (1,))
        turned = weight.T

        def step(state, x):
            state = torch.tanh(state @ turned + x)
            return state, state.sum(1) * inputs[3]

        last, ys = scan_on(device)(step, start, xs)
        return last, ys, torch.autograd.grad(last.sum() + ys.square().sum(), inputs)

    assert_as_eager(program, rtol=1e-4, atol=1e-4)


def test_a_body_is_recorded_a_few_times_and_compiled_once():
    calls = []

    def run(rate):
        def step(total, x):
            calls.append(1)
            return total * rate + x, total

        return scan(step, torch.zeros((), device="xla"), torch.ones(500, device="xla"))[0].item()

    assert run(0.5) == pytest.approx(2)
    compiled = count("UncachedCompile")
    assert run(0.75) == pytest.approx(4)
    assert len(calls) <= 6 and count("UncachedCompile") == compiled


def test_a_scan_takes_pytrees_with_integers_and_none():
    def step(carry, x):
        carry["count"] += 1
        return {"count": carry["count"], "sum": carry["sum"] + x[0], "no": None}, (x[1] > 4, None)

    start = {"count": torch.tensor(0).to("xla"), "sum": torch.zeros(2).to("xla"), "no": None}
    xs = torch.ones(12, 2, device="xla").requires_grad_(), torch.arange(12, device="xla")
    last, (flags, nothing) = scan(step, start, xs)
    last["sum"].sum().backward()
    assert (last["count"].item(), start["count"].item(), nothing) == (12, 0, None)
    assert flags.tolist() == [False] * 5 + [True] * 7 and xs[0].grad.tolist() == [[1, 1]] * 12


def test_scans_nest_and_can_be_checkpointed():
    def program(device):
        inputs = xs, gain = leaves(device, (10, 11, 3), (3,))
        loop, calls = scan_on(device), []

        def inner(state, x):
            calls.append(1)
            return torch.sin(state * gain + x), state

        def outer(state, rows):
            state, states = loop(inner, state, rows)
            return state, states.sum()

        _, ys = checkpoint(lambda x: loop(outer, x[0, 0], x), xs, use_reentrant=False)
        assert device == "cpu" or len(calls) < 20
        return ys, torch.autograd.grad(ys.sum(), inputs)

    assert_as_eager(program, rtol=1e-4, atol=1e-4)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(context, slope):
        x, gain = context.saved_tensors
        return slope * gain, slope * x


BODIES = {
    "reads a value": lambda state, x, gain, seen: state + x * (2 if x.sum() > 0 else 3),
    "changes an outside tensor": lambda state, x, gain, seen: state + x * seen.add_(1).clone(),
    "grows": lambda state, x, gain, seen: torch.cat([state, x]),
    "hides a weight": lambda state, x, gain, seen: Scaled.apply(state, gain) + x,
    "has a fallback": lambda state, x, gain, seen: state + x.cummin(0).values * gain,
}


@pytest.mark.parametrize("name", BODIES)
def test_any_body_gives_eagers_results(name):
    def program(device):
        inputs = start, xs, gain = leaves(device, (3,), (12, 3), (3,))
        seen = torch.zeros(3, device=device)
        last, _ = scan_on(device)(lambda c, x: (BODIES[name](c, x, gain, seen), x), start, xs)
        return last, seen, torch.autograd.grad(last.sum(), inputs, materialize_grads=True)

    assert_as_eager(program)


def test_each_step_draws_its_own_random_numbers():
    xs = torch.ones(20, 64, device="xla", requires_grad=True)
    _, ys = scan(lambda c, x: (c, nn.functional.dropout(x)), xs[0].detach(), xs)
    ys.sum().backward()
    assert len(ys.unique(dim=0)) == 20 and torch.equal(xs.grad, ys)


def test_a_bad_index_in_a_body_raises_and_loses_nothing():
    table, indices = torch.arange(4.0).to("xla"), hidden(torch.arange(12, device="xla"))

    def total(indices):
        step = lambda c, i: (c + table.index_select(0, i[None]), c)  # noqa: E731
        return scan(step, table[:1], indices)[0].item()

    with pytest.raises(IndexError, match="out of range"):
        total(indices)
    assert total(indices % 4) == 18


@pytest.mark.parametrize("loop", [while_loop, torch.while_loop])
@pytest.mark.parametrize(("start", "steps"), [(27, 111), (1, 0)])
def test_a_while_loop_breaks_no_graph(loop, start, steps):
    def collatz(n, count):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

    n, zero = torch.tensor(start, device="xla"), torch.tensor(0, device="xla")
    with one_graph():
        last, taken = loop(lambda n, count: n != 1, collatz, (n, zero))
    assert (last.item(), taken.item(), n.item()) == (1, steps, start)


@pytest.mark.parametrize("loop", [while_loop, torch.while_loop])
def test_a_while_loop_has_gradients(loop):
    x = torch.tensor(3.0, device="xla", requires_grad=True)
    loop(lambda y: y < 100, lambda y: (y * y,), (x,))[0].backward()
    assert x.grad.item() == 8 * 3**7


def test_fori_loop_takes_its_bounds_from_the_device():
    bounds, x = torch.tensor([2, 12], device="xla"), torch.ones(2, device="xla")
    with one_graph():
        left, result = fori_loop(bounds[0], bounds[1], lambda y: y * 2, x)
    assert (left.item(), result.tolist()) == (0, [1024, 1024])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_breaks_no_graph_and_has_gradients(sign):
    def program(device):
        x, weight = leaves(device, (3,), (3, 3))
        with one_graph():
            y = torch.cond(x.sum() * sign > 0, lambda x: weight @ x, lambda x: x.cos(), (x,))
            return y, torch.autograd.grad(y.sum(), (x, weight))

    assert_as_eager(program)


def test_the_branch_that_is_not_taken_does_not_run():
    table, index = torch.arange(4.0).to("xla"), hidden(torch.tensor([9], device="xla"))
    picked = torch.cond(index < 4, lambda: table.index_select(0, index), lambda: -table[1:2])
    assert picked.tolist() == [-1]


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, fullgraph=True)])
def test_pytorchs_scan_has_eagers_gradients(wrap):
    def program(device):
        inputs = leaves(device, (4,), (30, 4), (4, 4))

        def run(start, xs, weight):
            step = lambda c, x: (torch.tanh(weight @ c + x), c * x)  # noqa: E731
            return (plain_scan if device == "cpu" else torch_scan)(step, start, xs)

        last, ys = (run if device == "cpu" else wrap(run))(*inputs)
        return last, ys, torch.autograd.grad(last.sum() + ys.sum(), inputs)

    assert_as_eager(program)


def test_a_loop_is_xlas_own_in_stablehlo():
    xs = quickmatch.placeholder([1000, 4])
    text = quickmatch.dump.stablehlo(scan(lambda c, x: (torch.tanh(c + x), c), xs[0], xs))
    assert text.count("stablehlo.while") == text.count("stablehlo.tanh") == 1
    assert "custom_call" not in text


def test_ctrl_c_ends_an_endless_loop_and_the_device_goes_on():
    source = f"""
        import os, signal, torch
        os.environ.pop("PJRT_LIBRARY_PATH", None)  # a plugin cannot be interrupted
        from torch_xla.experimental.fori_loop import while_loop
        x = torch.ones((), device="xla")
        (y,) = while_loop(lambda y: y > 0, lambda y: (y + 1,), (x,))
        signal.signal({signal.SIGALRM}, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        try:
            y.item()
        except KeyboardInterrupt:
            print((x + 1).item())
    """
    assert script_output(source) == "2.0"


def test_more_layers_compile_no_more_graphs():
    def train(depth):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(13, 13), nn.Tanh()) for _ in range(depth)))
        moved, x = copy.deepcopy(layers).to("xla"), torch.randn(2, 13)
        layers(x).sum().backward()
        before = quickmatch._C.cached_executables()
        scan_layers(moved, x.to("xla")).sum().backward()
        torch.testing.assert_close(moved[0][0].weight.grad.cpu(), layers[0][0].weight.grad)
        return quickmatch._C.cached_executables() - before

    assert train(4) > 0 and train(24) == 0


def test_gradients_accumulate_as_over_the_whole_batch():
    def program(device):
        model, xs = nn.Linear(3, 1).to(device), torch.randn(4, 5, 3).to(device)
        if device == "cpu":
            (loss := model(xs).square().mean()).backward()
            return loss, torch.tensor(4.0), model.weight.grad
        step = lambda x, seen: (model(x).square().mean(), seen + 1)  # noqa: E731
        return *gradient_accumulation(step, (xs,), model, xs.new_zeros(())), model.weight.grad

    assert_as_eager(program)


def test_a_pure_function_is_traced_once_for_each_shape():
    calls = []

    @assume_pure
    def affine(x, scale, *, shift):
        calls.append(1)
        return {"y": x * scale + shift}

    x = torch.ones(2, device="xla", requires_grad=True)
    affine(x, 3, shift=x)
    calls.clear()
    affine(x, 3, shift=x * 2)["y"].sum().backward()
    assert not calls and x.grad.tolist() == [5, 5]
    assert affine(x, 4, shift=x)["y"].tolist() == [5, 5]


def test_a_pure_module_follows_its_weights_and_updates_its_buffers():
    def program(device):
        plain = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device)
        model, x = plain if device == "cpu" else PureModule(plain), torch.randn(4, 3).to(device)
        for is_training in (False, False, True):
            model.train(is_training)(x)[0].sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        return plain.state_dict()

    assert_as_eager(program)
