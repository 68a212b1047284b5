"""The benchmark's own checks and outputs. Nothing here judges a time."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy
import pytest

from bench.measure import Figures, is_right, relative_error
from bench.workloads import WORKLOADS
from support import ROOT


@pytest.mark.parametrize(("factor", "verdict"), [(1.0001, True), (1.1, False), (numpy.nan, False)])
def test_a_result_or_a_gradient_that_is_off_is_wrong(factor, verdict):
    error = relative_error(factor * numpy.ones(5), numpy.ones(5))
    assert is_right(Figures(0, error), WORKLOADS["bert-infer"]) == verdict
    assert is_right(Figures(0, 0, gradient_error=error), WORKLOADS["mlp-train"]) == verdict


@pytest.mark.slow
def test_a_run_saves_its_figures_and_a_chart(tmp_path):
    arguments = ["mlp-train", "--engines", "quickmatch", "--turns", "1", "--output", tmp_path]
    subprocess.run([sys.executable, "-m", "bench", *arguments], cwd=ROOT, check=True)
    workload = json.loads((tmp_path / "results.json").read_text())["workloads"]["mlp-train"]
    # Each layer has three products, but the first needs no gradient for its input.
    assert workload["flops"] == 2 * 64 * (2 * 784 * 512 + 3 * 512 * 512 + 3 * 512 * 10)
    assert workload["engines"]["quickmatch"]["is_right"]
    assert "mlp-train" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()


@pytest.mark.slow
def test_the_distributed_run_checks_its_losses_and_counts_its_bytes(tmp_path):
    command = [sys.executable, "-m", "bench.distributed", "mlp-train", "--output", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    engines = json.loads((tmp_path / "distributed.json").read_text())["engines"]
    gradient_bytes = 4 * (785 * 512 + 513 * 512 + 513 * 10)
    assert len(engines) == 4
    for own in engines.values():
        assert own["is_right"]
        assert own["sent_bytes"] == pytest.approx(gradient_bytes, rel=0.1)
