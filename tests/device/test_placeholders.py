"""Tensors with no value, and dumps that run nothing."""

import resource

import pytest
import torch
from torch import nn

import quickmatch
import torch_xla
from support import count, graphs_run
from torch_xla.core.xla_builder import create_placeholder_tensor

text_of = torch_xla._XLAC._get_xla_tensors_text


def test_a_placeholder_is_an_ordinary_tensor_until_it_is_read():
    p = create_placeholder_tensor((32, 16), torch.bfloat16)
    result = (p.T + 1.0).float().sum(1)
    assert (result.shape, result.dtype, result.device) == ((16,), torch.float32, p.device)
    for read in (result.cpu, result[0].item, result.tolist, lambda: torch.nonzero(p)):
        with pytest.raises(RuntimeError, match="placeholder"):
            read()


def test_a_dump_runs_and_compiles_nothing_and_holds_only_what_is_asked_for():
    p, real = quickmatch.placeholder((4,)), torch.arange(4.0, device="xla").exp()
    unrelated, before = real.sin(), (graphs_run(), count("KernelsCompiled"))
    text = text_of(p * real)
    assert (graphs_run(), count("KernelsCompiled")) == before
    assert (text.count("parameter"), "exp(" in text, "sin(" in text) == (1, True, False)
    assert "parameter" not in text_of([unrelated])
    torch.testing.assert_close(unrelated.cpu(), torch.arange(4.0).exp().sin())


def test_the_hlo_of_a_placeholder_is_what_xla_parses():
    xla_client = pytest.importorskip("jaxlib.xla_client")
    p, before = create_placeholder_tensor((32, 32), torch.float32), graphs_run()
    text = torch_xla._XLAC._get_xla_tensors_hlo([p + 1.0])
    assert text == torch_xla._XLAC._get_xla_tensors_hlo(p + 1.0)
    parsed = xla_client.hlo.hlo_module_from_text(text).to_string()
    assert "f32[32,32]{1,0} parameter(0)" in parsed and " add(" in parsed
    assert graphs_run() == before


def test_other_pending_work_is_unharmed():
    real = torch.ones(3, device="xla") * 2
    symbolic = quickmatch.placeholder((3,)) + real
    real += 1
    with pytest.raises(RuntimeError, match="placeholder"):
        symbolic.cpu()
    quickmatch.sync()
    assert real.tolist() == [3, 3, 3]
    assert text_of(symbolic).count("add(") == 1  # it has `real` as it was at the time


def test_a_write_from_a_placeholder_takes_a_value_away_and_a_whole_write_gives_one():
    p, x = quickmatch.placeholder((3,)), torch.ones(3).to("xla")
    earlier = x * 5
    x[1:] += p[1:]
    with pytest.raises(RuntimeError, match="placeholder"):
        x.cpu()
    assert earlier.tolist() == [5, 5, 5]
    x.copy_(torch.arange(3.0))
    p.fill_(7)
    assert (x + p).tolist() == [7, 8, 9]


def test_a_wrong_shape_is_still_named():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        quickmatch.placeholder((2, 3)) @ quickmatch.placeholder((4, 5))


@pytest.mark.parametrize("shape", [(-1, 2), (2**40, 2**40), (1.5,)])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises((RuntimeError, TypeError)):
        quickmatch.placeholder(shape)


def test_a_dump_takes_views_and_empty_tensors_and_no_cpu_tensor():
    p = quickmatch.placeholder((4, 6))
    text = text_of([p[1:3].T, p[:0], p])
    assert "f32[4,6] parameter" in text and "f32[6,2]" in text
    assert text.splitlines()[-1].count("%") == 3
    with pytest.raises(RuntimeError, match="on cpu"):
        text_of(torch.ones(2))


def test_a_model_larger_than_memory_is_traced_forward_and_backward():
    width = 1 << 17  # 64 GiB a layer
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
        model[2].weight = model[0].weight
    model.load_state_dict(quickmatch.placeholders_like(model.state_dict()), assign=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    loss = model(quickmatch.placeholder((2, width))).square().mean()
    assert text_of(loss).count(f"f32[{width},{width}] parameter") == 2
    loss.backward()
    assert text_of(model[1].weight.grad).count("dot(") == 5
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < peak + (100 << 10)


def test_a_long_chain_is_dropped_without_recursion():
    x, before = quickmatch.placeholder(()), graphs_run()
    for _ in range(100_000):
        x = x.neg()
    del x
    assert graphs_run() == before
