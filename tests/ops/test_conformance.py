"""PyTorch's own test databases, against eager. The sweep forks, so it gets a fresh process."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from conformance import lists, operator_table, sweep
from conformance.oracle import assert_agrees, assert_same_distribution
from quickmatch import _C
from support import ROOT

of_the_newest_release = pytest.mark.skipif(
    not lists.IS_NEWEST_RELEASE, reason="it checks a list of the newest release's operators"
)


def run_sweep(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tests.conformance", *arguments],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )


def assert_passed(finished):
    print(finished.stdout)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    log = tmp_path_factory.mktemp("conformance") / "log"
    return run_sweep("--quick", f"--log={log}"), log


@pytest.fixture
def records(quick_run):
    return sweep.read(quick_run[1])


def test_the_quick_checks_agree_with_eager(quick_run):
    assert_passed(quick_run[0])


@of_the_newest_release
def test_every_lowering_ran_compiled_and_was_compared(records):
    untested = operator_table.untested_lowerings(records)
    assert not untested, "tests/conformance/quick_checks.txt needs a check that passes for each"


@of_the_newest_release
def test_the_page_of_operators_is_current(records):
    hint = "run: python -m tests.conformance --update-docs"
    assert operator_table.PAGE.read_text() == operator_table.page(records), hint


@of_the_newest_release
def test_nine_in_ten_core_operators_are_compiled(records):
    groups = operator_table.core_groups(records)
    assert not groups[operator_table.UNTESTED]
    computing = sum(len(names) for how, names in groups.items() if how != operator_table.METADATA)
    assert len(groups[operator_table.FALLBACK]) <= 0.1 * computing


def test_a_slice_of_the_entries_agrees_with_eager():
    assert_passed(run_sweep("--samples=2", "--every=23"))


@pytest.mark.slow
def test_every_entry_agrees_with_eager():
    assert_passed(run_sweep())


@of_the_newest_release
def test_each_allowed_fallback_is_of_an_operator_that_can_have_it():
    lowered = set().union(*operator_table.lowerings().values())
    known = {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()}
    stale = [
        (operator, reason)
        for operator, reason in lists.allowed_fallbacks()
        if operator not in known
        or (reason != lists.SPARSE and (operator in lowered) == (reason == lists.NO_LOWERING))
    ]
    assert not stale


def agrees(function):
    x = torch.tensor([3.0, -1.0, 2.0])
    return partial(assert_agrees, lambda place: function(place(x)))


@pytest.mark.parametrize(
    ("function", "fallback"),
    [
        (torch.lgamma, ("lgamma", lists.NO_LOWERING)),
        (lambda x: x[x > 0], ("index.Tensor", "it indexes with a mask")),
    ],
)
def test_a_fallback_fails_a_check_unless_it_is_listed_with_its_reason(function, fallback):
    sweep.run_check(agrees(function), {fallback})
    with pytest.raises(AssertionError, match="not in allowed_fallbacks"):
        sweep.run_check(agrees(function), {(fallback[0], "another reason")})


def test_an_operator_counts_as_compiled_only_if_its_values_were_compared():
    def compiled(function):
        return sweep.run_entry([("call", agrees(function))], set())["compiled"]

    assert compiled(torch.sinh) == ["sinh"]
    assert compiled(lambda x: x[0].sinh()) == []
    assert compiled(lambda x: x.sinh() + torch.rand_like(x)) == []
    assert compiled(lambda x: [x.sinh(), x.cosh()][1]) == ["cosh"]


def test_the_comparison_of_distributions_notices_a_wrong_scale():
    def draw(place):
        return torch.randn(20_000, device=place.device) * (1.2 if place.device == "xla" else 1)

    with pytest.raises(AssertionError, match="distributions differ"):
        assert_same_distribution(draw)


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y * 1.0001,
        lambda y: y.double(),
        lambda y: y.t().contiguous().t(),
        lambda y: y.masked_fill(y > 50, torch.nan),
    ],
)
def test_the_comparison_notices_a_small_fault(fault):
    def program(place):
        y = place(torch.arange(6.0).view(2, 3)).exp()
        return fault(y) if place.device == "xla" else y

    with pytest.raises(AssertionError):
        assert_agrees(program, strides=True)


# Matmuls, convolutions and attention, in the types that a dot instruction can take.
CONTRACTIONS = ["*mm*", "*matmul*", "*linear/*", "*Linear/*", "*conv*", "*Conv*", "*attention*"]


@pytest.mark.slow
@pytest.mark.parametrize("name", _C.dot_instructions())
def test_contractions_agree_with_each_dot_instruction_forced(name, monkeypatch):
    monkeypatch.setenv("QUICKMATCH_DOT", name)
    types = ["float16"] if "fp16" in name else ["bfloat16"] if "bf" in name else ["int8", "uint8"]
    patterns = [f"{each.removesuffix('/*')}/{dtype}" for each in CONTRACTIONS for dtype in types]
    assert_passed(run_sweep(*patterns, "*pack_mm*", "*int_mm*"))
