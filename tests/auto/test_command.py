"""`python -m quickmatch` and `%load_ext quickmatch`, beside plain Python."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import PYTHONPATH

SCRIPTS = Path(__file__).parent / "scripts"
ENVIRONMENT = {**os.environ, "PYTHONPATH": PYTHONPATH}


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=ENVIRONMENT, **pipes, **options)


def outcomes(*processes):
    return [(*each.communicate(timeout=300), each.returncode) for each in processes]


def both_ways(*arguments, **options):
    return outcomes(start(*arguments, **options), start("-m", "quickmatch", *arguments, **options))


def assert_same_output(plain, ours):
    assert (plain[2], ours[2]) == (0, 0), plain[1] + ours[1]
    number = r"-?\d+\.\d+"
    assert re.sub(number, "#", ours[0]) == re.sub(number, "#", plain[0])
    expected, actual = ([*map(float, re.findall(number, each[0]))] for each in (plain, ours))
    assert actual == pytest.approx(expected, abs=2e-3)


def assert_compiled(report, *operations):
    kernels = report[report.index("Kernels") :]
    assert all(name in kernels for name in operations), report


def test_a_script_for_the_cpu_prints_the_same_and_its_files_open_without_quickmatch(tmp_path):
    script, saved = SCRIPTS / "for_cpu.py", tmp_path / "ours.pt"
    plain, ours = outcomes(
        start(script, tmp_path / "plain.pt"), start("-m", "quickmatch", "--explain", script, saved)
    )
    assert_same_output(plain, ours)
    assert_compiled(ours[1], "mm")
    reader = f"""
        import sys, torch
        bias = torch.load({str(saved)!r})["model"]["_orig_mod.head.bias"]
        torch.export.load({str(saved)!r} + ".pt2").module()(torch.ones(2, 4))
        print(bias.device, "quickmatch" in sys.modules)
    """
    assert outcomes(start("-c", textwrap.dedent(reader)))[0][0] == "cpu False\n"


def test_a_script_for_cuda_prints_what_it_would_on_the_cpu(tmp_path):
    script, twin = SCRIPTS / "for_cuda.py", tmp_path / "twin.py"
    twin.write_text(script.read_text().replace("cuda", "cpu"))
    plain, ours = outcomes(
        start(twin, tmp_path / "plain.pt"),
        start("-m", "quickmatch", "--explain", script, tmp_path / "ours.pt"),
    )
    assert_same_output(plain, ours)
    assert_compiled(ours[1], "mm")


def test_a_move_to_cuda_copies_and_the_program_can_be_told_of_a_gpu(tmp_path):
    (tmp_path / "gpu.py").write_text(
        textwrap.dedent("""
        import torch, torch_xla.core.xla_model
        assert torch.cuda.is_available()
        first, second = torch.zeros(1), torch.zeros(1)
        moved = first.cuda().add_(1) + second.to(0).add_(1) + torch.cuda.FloatTensor([1])
        moved.cpu().add_(1)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(), end.record()
        print(first, second, moved, moved.is_cuda, first.is_cuda, start.elapsed_time(end) > 0)
        """)
    )
    ((output, errors, _),) = outcomes(start("-m", "quickmatch", "--cuda", tmp_path / "gpu.py"))
    expected = "tensor([0.]) tensor([0.]) tensor([3.], device='cuda:0') True False True\n"
    assert output == expected, errors


def test_a_program_that_is_too_small_to_gain_goes_back_to_eager_until_it_builds_a_larger_model():
    plain, ours = both_ways(SCRIPTS / "tiny_steps.py")
    assert_same_output(plain, ours)
    assert ours[1].split() == ["False", "True", "True", "False"]


def test_a_seeded_run_repeats_itself_across_the_return_to_eager(tmp_path):
    script = tmp_path / "seeded.py"
    script.write_text(
        textwrap.dedent("""
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1500):
            loss = (model(torch.randn(8, 4)) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 100 == 0:
                print(loss.is_cpu, loss.item())
        """)
    )
    first, second = outcomes(*(start("-m", "quickmatch", script) for _ in range(2)))
    assert first[0] == second[0]
    assert first[0].split()[0] == "False" and first[0].split()[-2] == "True", first


def test_torchvision_imports_dynamo_only_once_it_asks_it_something(tmp_path):
    (tmp_path / "vision.py").write_text(
        textwrap.dedent("""
        import sys, torch, torchvision
        print("torch._dynamo" in sys.modules)
        print(sys.modules["torchvision.ops.roi_align"].is_compile_supported("cpu"))
        """)
    )
    plain, ours = both_ways(tmp_path / "vision.py")
    assert ours[0].split() == ["False", plain[0].split()[1]], ours[1]


SMALL_CALLS = """
import sys, torch
{}
x = torch.ones(2)
for _ in range(15_000):
    x = x * 1
print(x.is_cpu, "torch._dynamo" in sys.modules)
{}
"""


@pytest.mark.parametrize(
    ("before", "after", "goes_back"),
    [
        ("torch.optim.Adam([torch.ones(2, requires_grad=True)]).step()", "", True),
        ("model = torch.nn.Linear(2, 2); torch.nn.ReLU()(model.bias.data)", "model(x)", False),
        ("kept = torch.rand(2048, 2048) @ torch.rand(2048, 2048); kept.tolist()", "", False),
        ("loss = torch.ones(2, requires_grad=True).exp().sum()", "loss.backward()", False),
        ("", "x.cuda()", False),
    ],
    ids=["small", "unused model", "earlier work", "pending backward", "later cuda"],
)
def test_when_small_calls_end_the_use_of_the_device(before, after, goes_back, tmp_path):
    (tmp_path / "small.py").write_text(SMALL_CALLS.format(before, after))
    ((output, errors, status),) = outcomes(start("-m", "quickmatch", tmp_path / "small.py"))
    assert (output, status) == (f"{goes_back} False\n", 0), errors


PROGRAM = """
import atexit, multiprocessing, sys
import torch

def fill(tensor):
    tensor += torch.ones(2)

def fail():
    torch.nn.functional.softmax(torch.ones(2), 3)

if __name__ == "__main__":
    print(sys.argv, sys.path[0], __file__, __package__, __spec__ and __spec__.name)
    print(sorted(globals()))
    atexit.register(lambda: print(sys.modules["__main__"].fill is fill))
    if "exit" in sys.argv:
        shared = torch.zeros(2)
        for method in ("spawn", "fork"):
            child = multiprocessing.get_context(method).Process(target=fill, args=(shared,))
            child.start()
            child.join()
        print(shared)
        sys.exit(3)
    try:
        fail()
    except IndexError as error:
        raise ValueError("in the program") from error
"""


@pytest.mark.parametrize(
    "arguments",
    [("folder/program.py", "exit", "--explain", "-m"), ("-m", "folder.program", "-h"), ("no.py",)],
)
def test_arguments_tracebacks_status_and_children_are_as_under_plain_python(arguments, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/program.py").write_bytes(b"\xef\xbb\xbf" + PROGRAM.encode())
    plain, ours = both_ways(*arguments, cwd=tmp_path)
    assert ours == plain and plain[2] != 0


def test_a_notebook_runs_on_the_device_in_a_real_kernel(monkeypatch, tmp_path):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel(env={**ENVIRONMENT, "IPYTHONDIR": str(tmp_path)})
    client = manager.client()

    def run(cell):
        shown = []
        reply = client.execute_interactive(cell, timeout=120, output_hook=shown.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        contents = [each["content"] for each in shown]
        return "".join(x.get("text") or x.get("data", {}).get("text/plain", "") for x in contents)

    try:
        client.start_channels()
        client.wait_for_ready(120)
        run("import torch\nbefore = torch.ones(2, 2)")
        run("%load_ext quickmatch")
        run("import quickmatch\nx = (torch.eye(2) * 3).to('cpu') @ before")
        assert (
            run("quickmatch.metrics.counters()['UncachedCompile'], x.device.type") == "(1, 'xla')"
        )
        assert run("x.cuda().sum().cpu()") == "tensor(12.)"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
