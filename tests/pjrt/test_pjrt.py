"""The device on XLA's real CPU plugin, and how a backend is chosen.

A process has one backend, so each test here starts another. Most run tests from other files.
"""

import importlib.metadata
import os
import re
import subprocess
import sys

import pytest
import torch

from quickmatch import backends
from quickmatch.distributed import ZeroOptimizer
from ranks import Classifier, assert_same_weights, run_ranks, train, train_eagerly
from support import PYTHONPATH, ROOT, script_output


def plugin_path():
    try:
        package = importlib.metadata.distribution("xla-cpu-pjrt")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("xla-cpu-pjrt is not installed")
    return str(package.locate_file("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"))


@pytest.fixture
def plugin(monkeypatch):
    """Puts the processes that a test starts on the plugin."""
    monkeypatch.setenv("PJRT_LIBRARY_PATH", plugin_path())
    return plugin_path()


def run_module(*arguments):
    finished = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
        check=False,
    )
    print(finished.stdout, finished.stderr)
    return finished


def assert_tests_pass(*tests):
    arguments = [f"tests/{test}" for test in tests]
    assert run_module("pytest", "-q", "-p", "no:cacheprovider", *arguments).returncode == 0


def train_with_zero(index, plugin):
    os.environ["PJRT_LIBRARY_PATH"] = plugin
    reference, model = Classifier(), Classifier("xla")
    train_eagerly(reference, torch.optim.AdamW(reference.parameters(), lr=0.01), range(10))
    train(model, ZeroOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01), range(10))
    assert_same_weights(model, reference)
    assert backends.description().startswith(f"cpu:{index} ")


def test_two_ranks_of_zero_match_eager():
    run_ranks(2, train_with_zero, plugin_path())


def test_a_slice_of_the_devices_tests_passes(plugin):
    assert_tests_pass(
        "pjrt/plugin_cases.py",
        "device/test_bad_indices.py::test_the_host_works_out_an_index_without_running_the_graph",
        "device/test_errors.py::test_work_around_a_failure_stands",
        "device/test_errors.py::test_a_fallback_fails_at_the_flush_like_a_check",
        "device/test_fallbacks.py::test_types_that_the_compiler_lacks_are_carried",
        "device/test_process.py::test_a_process_exits_cleanly[daemons in a loop]",
    )


def test_loops_are_the_plugins_own(plugin):
    assert_tests_pass("compile/test_loops.py")


def test_spmd_runs_on_four_devices(plugin, monkeypatch):
    monkeypatch.setenv("XLA_USE_SPMD", "1")
    assert_tests_pass("compat/test_spmd.py")


@pytest.mark.slow
def test_the_devices_tests_pass(plugin):
    assert_tests_pass(
        "device/test_aliasing.py",
        "device/test_errors.py",
        "device/test_serialization.py",
        "device/test_threads.py",
        "device/test_process.py::test_a_process_exits_cleanly",
    )


@pytest.mark.slow
def test_a_process_exits_cleanly_with_runs_under_way(plugin):
    source = """
        import torch, quickmatch
        x = torch.ones(512, 512, device="xla")
        for _ in range(40):
            x = (x @ x).tanh()
            quickmatch.sync()
    """
    assert script_output(source) == ""


def test_a_second_process_compiles_nothing(plugin, tmp_path):
    source = """
        import torch, quickmatch
        weights = torch.eye(8, device="xla")
        batches = (torch.ones(rows, 8, device="xla") for rows in range(2, 9))
        print(sum((batch @ weights).sum().item() for batch in batches))
        print(quickmatch.metrics.counters().get("PluginCompile", 0) > 0)
    """
    outputs = [script_output(source, XDG_CACHE_HOME=str(tmp_path)).split() for _ in range(2)]
    assert outputs == [["280.0", "True"], ["280.0", "False"]]
    for entry in tmp_path.rglob("*"):
        if entry.is_file():
            entry.write_bytes(entry.read_bytes()[:-1])
    assert script_output(source, XDG_CACHE_HOME=str(tmp_path)).split() == outputs[0]


def share_that_passes(*arguments):
    report = run_module("tests.conformance", "*/float32", *arguments).stdout
    passed, compared = re.search(r"(\d+) of (\d+) entries pass", report).groups()
    return int(passed) / int(compared)


def test_a_slice_of_pytorchs_samples_agrees_with_eager(plugin):
    assert share_that_passes("--samples=1", "--every=61") == 1


@pytest.mark.slow
def test_pytorchs_samples_agree_with_eager(plugin):
    assert share_that_passes() >= 0.97


@pytest.mark.slow
def test_the_benchmarks_workloads_agree_with_eager(plugin, tmp_path):
    finished = run_module("bench", "--engines=xla", "--turns=1", f"--output={tmp_path}")
    assert finished.returncode == 0 and "WRONG" not in finished.stdout
    assert finished.stdout.count("| XLA") == finished.stdout.count("| eager") >= 12


def test_the_choice_waits_for_first_use_and_a_bad_one_loses_nothing(plugin, tmp_path):
    def library(name, source):
        path = tmp_path / name
        compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-o", path, "-"]
        subprocess.run(compiler, input=source, text=True, check=True)
        return str(path)

    # A table that has a version, and no function that could be called.
    future = 'extern "C" void* GetPjrtApi() { static long t[200] = {1600, 0, 24, 0, 1}; return t; }'
    (tmp_path / "text.so").write_text("not a library")
    cases = [
        ("GPU", "", "ValueError: PJRT_DEVICE is 'GPU', but must be CPU, CUDA, TPU"),
        ("", str(tmp_path / "none.so"), "which is not a file"),
        ("", str(tmp_path / "text.so"), "cannot load the PJRT plugin"),
        ("", library("plain.so", "int nothing;"), "is not a PJRT plugin"),
        ("", library("future.so", future), "has version 1.0 of the PJRT interface"),
        # No machine has such a rank's chip, so neither plugin is ever loaded.
        ("CUDA", "", "cannot run on CUDA"),
        ("TPU", "", "cannot run on TPU"),
    ]
    source = f"""
        import os, torch, quickmatch
        from quickmatch import backends
        os.environ["LOCAL_RANK"] = "1001"
        for kind, path, complaint in {cases!r}:
            os.environ.update(PJRT_DEVICE=kind, PJRT_LIBRARY_PATH=path)
            try:
                torch.ones(2, device="xla")
            except Exception as error:
                assert complaint in f"{{type(error).__name__}}: {{error}}", error
            assert not backends.is_started(), complaint
        os.environ["PJRT_LIBRARY_PATH"] = {plugin!r}
        backends.set_device_type("LIBRARY")
        print((torch.ones(2, device="xla") + 1).tolist(), backends.description())
    """
    assert script_output(source, PJRT_DEVICE="nonsense") == "[2.0, 2.0] cpu:1 (cpu)"
