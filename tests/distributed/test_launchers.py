"""One script runs under `torch_xla.launch` and under torchrun, on one host or two."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch

from quickmatch import distributed
from ranks import PYTHONPATH, Classifier, train_eagerly, weights

SCRIPT = str(Path(__file__).with_name("rank_script.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOOPBACK_IN_PROC = "0100007F"


@pytest.fixture
def start():
    """Starts a command. If the test fails first, SIGTERM has the launcher end its ranks."""
    processes = []

    def begin(*command, **variables):
        environment = {**os.environ, "PYTHONPATH": PYTHONPATH, **variables}
        environment = {name: value for name, value in environment.items() if value is not None}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(
            subprocess.Popen([*map(str, command)], env=environment, text=True, **pipes)
        )
        return processes[-1]

    yield begin
    for process in processes:
        process.terminate()
        process.wait()


def succeed(*processes):
    for process in processes:
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output


def wait_until(condition, *processes):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        time.sleep(0.05)


def paused_pids(directory, *processes):
    files = [directory / f"paused-{rank}" for rank in range(2)]
    pids = set()

    def have_paused():
        pids.update(int(text) for file in files if file.exists() and (text := file.read_text()))
        return len(pids) == 2

    wait_until(have_paused, *processes)
    return pids


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def assert_trained(directory, places):
    reference = Classifier()
    train_eagerly(reference, torch.optim.AdamW(reference.parameters(), 0.01), range(50))
    for rank, expected in enumerate(places):
        place, trained = torch.load(directory / f"result-{rank}")
        assert place == expected
        torch.testing.assert_close(trained, weights(reference), rtol=1e-4, atol=2e-5)


def test_launch_gives_each_device_a_process_and_cores_and_listens_on_loopback(start, tmp_path):
    succeed(
        start(
            sys.executable, SCRIPT, tmp_path, "describe", CPU_NUM_DEVICES="2", OMP_NUM_THREADS=None
        )
    )
    assert (tmp_path / "total").read_text() == "2.0"
    for rank in range(2):
        facts = json.loads((tmp_path / f"facts-{rank}").read_text())
        assert facts["place"] == [rank, rank, 2, 2]
        assert 1 <= facts["threads"] <= max(1, len(os.sched_getaffinity(0)) // 2)
        assert len(facts["listening"]) >= 2 and set(facts["listening"]) == {LOOPBACK_IN_PROC}


def test_one_device_is_a_plain_call_and_bad_counts_are_refused(monkeypatch):
    calls = []
    monkeypatch.delenv("CPU_NUM_DEVICES", raising=False)
    distributed.launch(lambda *args: calls.append((*args, os.getpid())), ("a",))
    assert calls == [(0, "a", os.getpid())]
    with pytest.raises(ValueError, match="1 or more, but it is 0"):
        distributed.launch(print, processes=0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(ValueError, match="RANK must be a whole number, from 0 to 1"):
        distributed.rank()


# Forks two ranks at a time, which run the script and then exit as any Python program does.
RUN_PAIRS = """
import os, runpy, socket, sys, torch
script, directory, count = sys.argv[1:]
for attempt in range(int(count)):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    pids = []
    for rank in "01":
        pids.append(os.fork())
        if pids[-1] == 0:
            os.environ.update(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            # With no directory, the collective is pending on both ranks.
            sys.argv = [script, directory + "/none" * (attempt % 2), "leave_pending_unlaunched"]
            runpy.run_path(script, run_name="__main__")
            sys.exit()
    print("statuses", [os.waitpid(pid, 0)[1] for pid in pids], flush=True)
"""


@pytest.mark.parametrize("count", [2, pytest.param(50, marks=pytest.mark.slow)])
def test_a_pending_collective_runs_at_exit_with_status_0(count, start, tmp_path):
    pairs = start(sys.executable, "-c", RUN_PAIRS, SCRIPT, tmp_path, count, GLOO_SOCKET_IFNAME="lo")
    output = pairs.communicate(timeout=1800)[0]
    assert output.count("statuses [0, 0]") == count, output
    assert (tmp_path / "total").read_text() == "2.0"


@pytest.mark.slow
def test_no_rank_outlives_a_killed_launcher(start, tmp_path):
    (tmp_path / "pause").touch()
    launcher = start(sys.executable, SCRIPT, tmp_path, "train", CPU_NUM_DEVICES="2")
    pids = paused_pids(tmp_path, launcher)
    launcher.kill()
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_from_the_checkpoint(start, tmp_path):
    (tmp_path / "crash").touch()
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    succeed(start(*TORCHRUN, *options, SCRIPT, tmp_path, "train"))
    assert_trained(tmp_path, [[5, 0, 0], [5, 0, 1]])


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two new network namespaces, joined by a cable and to nothing else."""
    names = [f"quickmatch-{uuid.uuid4().hex[:8]}-{index}" for index in range(2)]
    if not shutil.which("ip"):
        pytest.skip("making hosts needs iproute2")
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            peer = ["peer", "name", "cable", "netns", names[1]]
            ip("-n", names[0], "link", "add", "cable", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{index + 1}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names


@pytest.mark.slow
def test_two_hosts_fail_cleanly_when_their_link_is_cut_and_then_resume(hosts, start, tmp_path):
    def torchrun():
        options = ["--nnodes=2", "--master-addr=192.0.2.1", "--local-addr=192.0.2.1"]
        return [
            start(
                *["ip", "netns", "exec", name, *TORCHRUN, *options, f"--node-rank={index}"],
                *[SCRIPT, tmp_path, "train"],
                QUICKMATCH_PEER_TIMEOUT="3",
            )
            for index, name in enumerate(hosts)
        ]

    (tmp_path / "pause").touch()
    agents = torchrun()
    pids = paused_pids(tmp_path, *agents)
    ip("-n", hosts[1], "link", "set", "cable", "down")
    outputs = [agent.communicate(timeout=120)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [1, 1]
    assert "rank 1 has been silent for 3 seconds" in outputs[0]
    assert "rank 1 has had no answer from the job's store for 3 seconds" in outputs[1]
    assert not any(map(is_running, pids))

    ip("-n", hosts[1], "link", "set", "cable", "up")
    (tmp_path / "pause").unlink()
    succeed(*torchrun())
    assert_trained(tmp_path, [[5, 0, 0], [5, 1, 0]])
