"""Errors are eager's exceptions, and cost no weights."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quickmatch
from support import assert_as_eager, eager_error, hidden


def ones(device, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=device)


def late(device, *indices):
    return hidden(torch.tensor(indices, device=device))


AT_THE_CALL = {
    "broadcast": lambda d: ones(d, 2, 3) + ones(d, 4),
    "product shapes": lambda d: ones(d, 2, 3) @ ones(d, 4, 5),
    "product types": lambda d: ones(d, 2, 3) @ ones(d, 3, 5, dtype=torch.float64),
    "cast in place": lambda d: ones(d, 2, dtype=torch.int64).mul_(0.5),
    "shape in place": lambda d: ones(d, 3).add_(ones(d, 2, 3)),
    "type of out": lambda d: torch.exp(ones(d, 2), out=ones(d, 2, dtype=torch.int32)),
    "dimension": lambda d: ones(d, 2, 3).sum(2),
    "nothing to reduce": lambda d: ones(d, 3, 0).min(),
    "bool subtraction": lambda d: ones(d, 2).bool() - ones(d, 2).bool(),
    "concatenation": lambda d: torch.cat([ones(d, 2, 3), ones(d, 2, 4)]),
    "channels": lambda d: F.conv2d(ones(d, 1, 3, 5, 5), ones(d, 2, 4, 3, 3)),
    "norm shape": lambda d: F.layer_norm(ones(d, 2, 3), (4,)),
    "float index": lambda d: F.embedding(ones(d, 2), ones(d, 4, 3)),
    "copy shapes": lambda d: ones(d, 2, 3).copy_(ones(d, 4)),
    "copy from the host": lambda d: torch.empty(2, 3, device=d).copy_(torch.ones(4)),
    "fallback": lambda d: torch.linalg.solve_triangular(ones(d, 2, 3), ones(d, 2, 2), upper=True),
    "shared elements": lambda d: ones(d, 3).expand(2, 3).mul_(2),
    "shared elements of out": lambda d: torch.neg(ones(d, 5), out=ones(d, 1).expand(3)),
    "partial overlap": lambda d: (x := ones(d, 6))[1:].add_(x[:-1]),
    "overlapping copy": lambda d: (x := ones(d, 6))[1:].copy_(x[:-1]),
    "attention": lambda d: F.scaled_dot_product_attention(
        ones(d, 1, 2, 3, 4), ones(d, 1, 2, 3, 5), ones(d, 1, 2, 3, 4)
    ),
}

AT_THE_FLUSH = {
    "embedding": lambda d: F.embedding(late(d, 0, 4), ones(d, 4, 3)),
    "index": lambda d: ones(d, 3)[late(d, -4)],
    "gather": lambda d: ones(d, 3).gather(0, late(d, 3)),
    "label": lambda d: F.cross_entropy(ones(d, 2, 3), late(d, 0, 7)),
    "division": lambda d: torch.tensor([1], device=d) // torch.tensor([0], device=d),
}


def like(error):
    return pytest.raises(type(error), match=re.escape(str(error).splitlines()[0]))


@pytest.mark.parametrize("name", AT_THE_CALL)
def test_bad_metadata_raises_at_the_call(name):
    pending = torch.ones(2, device="xla") + 1
    for _ in range(2):
        with like(eager_error(AT_THE_CALL[name])):
            AT_THE_CALL[name]("xla")
    assert pending.tolist() == [2, 2]


@pytest.mark.parametrize("name", AT_THE_FLUSH)
def test_bad_data_raises_at_the_flush_even_if_the_result_is_dropped(name):
    AT_THE_FLUSH[name]("xla")
    with like(eager_error(AT_THE_FLUSH[name])) as caught:
        quickmatch.sync()
    assert "raised by aten::" in str(caught.value)
    quickmatch.sync()


def test_work_around_a_failure_stands():
    old, table = torch.ones(2).to("xla"), torch.ones(4, 2).to("xla")
    before = old + 1
    old.mul_(5)
    failed = F.embedding(late("xla", 9), table)
    dependent = failed.clone().add_(1)
    independent = before * 10
    old.add_(1)
    stale = old * 2
    with pytest.raises(IndexError, match=r"aten::(embedding|index_select)"):
        quickmatch.sync()
    assert (before.tolist(), independent.tolist(), old.tolist()) == ([2, 2], [20, 20], [5, 5])
    for lost in (failed, dependent, stale):
        with pytest.raises(IndexError):
            lost.cpu()
        with pytest.raises(IndexError):
            lost + 1
    assert dependent.zero_().tolist() == [[0, 0]]


def test_a_late_error_names_its_line_and_counts_the_writes_that_it_stopped():
    weight, index = torch.ones(2).to("xla"), late("xla", 9)
    line = inspect.currentframe().f_lineno + 1
    nn.Embedding(4, 2).to("xla")(index)
    for _ in range(3):
        weight.add_(1)
    with pytest.raises(IndexError) as caught:
        quickmatch.sync()
    assert f"recorded at test_errors.py:{line}" in str(caught.value)
    assert "3 later writes were skipped" in str(caught.value)


def test_small_edits_before_a_failure_are_made_once_and_those_after_it_never():
    table, rows = torch.zeros(100, 4).to("xla"), torch.tensor([7, 2, 7]).to("xla")
    table.index_add_(0, rows, ones("xla", 3, 4))
    table[2] += 10
    F.embedding(hidden(table[2].long()), ones("xla", 5, 2))
    table[3] += 1
    with pytest.raises(IndexError):
        quickmatch.sync()
    expected = torch.zeros(100, 4)
    expected[2], expected[7] = 11, 2
    assert torch.equal(table.cpu(), expected)


def test_the_first_of_two_failures_is_raised_and_each_result_keeps_its_own():
    first = AT_THE_FLUSH["division"]("xla")
    second = AT_THE_FLUSH["embedding"]("xla")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        second.cpu()
    with pytest.raises(IndexError):
        second.cpu()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        first.cpu()


@pytest.mark.parametrize("good_steps", [0, 3])
@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_bad_label_never_reaches_the_weights(good_steps, options):
    model = nn.Linear(4, 3).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step(label):
        optimizer.zero_grad()
        F.cross_entropy(model(ones("xla", 1, 4)), late("xla", label)).backward()
        optimizer.step()
        quickmatch.sync()

    for _ in range(good_steps):
        step(1)
    weight = model.weight.detach().cpu()
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        step(3)
    assert torch.equal(model.weight.cpu(), weight)
    step(2)
    assert model.weight.isfinite().all() and not torch.equal(model.weight.cpu(), weight)


def test_a_fallback_fails_at_the_flush_like_a_check():
    weight = torch.zeros(2).to("xla")
    values = torch.ones(3, dtype=torch.complex64).to("xla")
    assert values.gather(0, torch.tensor([1], device="xla")).item() == 1
    values.gather(0, late("xla", 5))
    weight.add_(1)
    with pytest.raises(RuntimeError, match="index 5 is out of bounds"):
        quickmatch.sync()
    assert weight.tolist() == [0, 0]


def test_an_impossible_allocation_raises_at_the_call():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 48, device="xla")
    with pytest.raises(torch.OutOfMemoryError):
        ones("xla", 1, dtype=torch.complex64).expand(1 << 44).sin()
    assert_as_eager(lambda device: ones(device, 2) + 1)


def test_running_out_of_memory_in_a_graph_keeps_the_other_work():
    row = torch.ones(1 << 23).to("xla")
    before = row[:2] + 1
    huge = row[:, None] * row
    after = before + 1
    with pytest.raises(torch.OutOfMemoryError, match="aten::mul"):
        quickmatch.sync()
    assert (before.tolist(), after.tolist()) == ([2, 2], [3, 3])
    with pytest.raises(torch.OutOfMemoryError):
        huge[0, 0].item()


def test_mixing_devices_is_refused():
    for mixed in (lambda x: x + torch.ones(2), lambda x: torch.tensor(1.0).add_(x.sum())):
        with pytest.raises(RuntimeError, match="same device"):
            mixed(ones("xla", 2))
    with pytest.raises(RuntimeError, match="no device xla:1"):
        ones("xla:1", 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "program"),
    [
        ("nested", lambda: torch.nested.nested_tensor([ones("xla", 2)])),
        ("quantized", lambda: torch.quantize_per_tensor(ones("xla", 2), 0.1, 0, torch.qint8)),
        (
            "quantized",
            lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8).to("xla"),
        ),
    ],
)
def test_what_is_unsupported_says_so_by_name(kind, program):
    with pytest.raises(NotImplementedError, match=f"does not support {kind} tensors"):
        program()
