"""For each row of quickmatch._patches, a program of the same name that fails without that patch.

test_patches.py runs this file as a script, which prints each program's outcomes as JSON. Some
patches cannot be undone, so the script imports Quickmatch with none applied, and forks each run.
"""

import contextlib
import copy
import importlib
import io
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from unittest import mock

import numpy
import torch
import torch.distributed as dist

Example = Callable[[], None]

PROGRAMS: dict[str, Example] = {}
SLOW_IMPORTS = ("torch._dynamo", "torch._inductor.runtime.benchmarking", "kernels")

# How long a forked child may take. It is short where a hang is the expected outcome.
patience = 120.0


def program(function: Example) -> Example:
    PROGRAMS[function.__name__] = function
    return function


def graphs_run() -> int:
    counters = sys.modules["quickmatch"].metrics.counters()
    return counters.get("CachedCompile", 0) + counters.get("UncachedCompile", 0)


def reloaded(value: object, save: Callable[..., None] = torch.save) -> object:
    file = io.BytesIO()
    save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def assert_views_stay_shared(duplicate: Callable[..., object]) -> None:
    base = torch.zeros(3).to("xla")
    new_base, new_view = duplicate([base, base[1:]])
    new_view.fill_(1)
    assert new_base.tolist() == [0, 1, 1]


def assert_in_child(condition: Callable[[], bool]) -> None:
    if (child := os.fork()) == 0:
        signal.setitimer(signal.ITIMER_REAL, patience)
        os._exit(0 if condition() else 1)
    assert os.waitpid(child, 0)[1] == 0


def parameter_with_gradient() -> torch.Tensor:
    parameter = torch.ones(2, device="xla", requires_grad=True)
    parameter.grad = torch.ones(2, device="xla")
    return parameter


@program
def register_device_module() -> None:
    torch.get_device_module("xla").synchronize()


@program
def run_backward_on_the_calling_thread() -> None:
    x = torch.ones(2).to("xla").requires_grad_()
    (x * x).sum().backward()
    assert (x.grad.tolist(), graphs_run()) == ([2, 2], 1)


@program
def allow_foreach_kernels() -> None:
    torch.nn.utils.clip_grad_value_(parameter_with_gradient(), 0.5, foreach=True)


@program
def allow_fused_optimizers() -> None:
    torch.optim.SGD([parameter_with_gradient()], fused=True).step()


@program
def keep_views_shared_in_copies() -> None:
    assert_views_stay_shared(copy.deepcopy)


@program
def construct_storages() -> None:
    assert torch.ones(2).to("xla").untyped_storage().clone().device.type == "xla"


@program
def tag_and_restore_storages() -> None:
    assert reloaded(torch.ones(2).to("xla")).is_xla


@program
def tag_storages_as_cpu() -> None:
    from torch_xla.core import xla_model

    assert reloaded(torch.ones(2).to("xla"), xla_model.save).is_cpu


@program
def pickle_tensors_as_views() -> None:
    assert_views_stay_shared(reloaded)


@program
def swap_bytes_on_the_host() -> None:
    x = torch.tensor([1], dtype=torch.int16).to("xla")
    x.untyped_storage().byteswap(torch.int16)
    assert x.item() == 256


@program
def share_with_numpy() -> None:
    assert numpy.asarray(torch.ones(2).to("xla")).tolist() == [1, 1]


@program
def time_the_computation() -> None:
    x = torch.ones(2).to("xla")
    importlib.import_module("torch.utils.benchmark").Timer("x + 1", globals={"x": x}).timeit(5)
    assert graphs_run() >= 5


def call_operator(name: str, *arguments: object) -> object:
    importlib.import_module(f"torch._higher_order_ops.{name}")
    return getattr(torch.ops.higher_order, name)(*arguments)


@program
def keep_branches_in_the_graph() -> None:
    x = torch.ones(()).to("xla")
    call_operator("cond", x > 0, lambda x: (x + 1,), lambda x: (x - 1,), (x,))
    assert graphs_run() == 0


@program
def keep_while_loops_in_the_graph() -> None:
    call_operator(
        "while_loop", lambda x: x < 3, lambda x: (x + 1,), (torch.ones(()).to("xla"),), ()
    )
    assert graphs_run() == 0


@program
def keep_scans_in_the_graph() -> None:
    calls, xs = [], torch.ones(50).to("xla")
    call_operator("scan", lambda c, x: calls.append(1) or [c + x, c + x], [xs[0]], [xs], ())
    assert len(calls) < 10


def mesh_of_one() -> object:
    return dist.init_device_mesh("xla", (1,))


def dtensor() -> torch.Tensor:
    module = importlib.import_module("torch.distributed.tensor")
    return module.distribute_tensor(torch.ones(2), mesh_of_one(), [module.Shard(0)])


@program
def give_meshes_process_groups() -> None:
    assert mesh_of_one().get_group().size() == 1


@program
def distribute_as_dtensors() -> None:
    assert dtensor().to_local().is_xla


@program
def seed_each_shard() -> None:
    assert dtensor().uniform_().full_tensor().max() < 1


@program
def resize_storages() -> None:
    x = torch.arange(4.0).to("xla")
    x.untyped_storage().resize_(8)
    assert x[:2].tolist() == [0, 1]


@program
def shard_fully_on_the_device() -> None:
    mesh_of_one()
    layer = importlib.import_module("torch.distributed.fsdp").fully_shard(torch.nn.Linear(2, 2))
    assert layer.weight.is_xla


def train_two_replicated_steps(index: int) -> None:
    importlib.import_module("quickmatch.distributed.process_group").ensure_default()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to("xla"))
    for _ in range(2):
        with importlib.import_module("torch_xla").compile(full_graph=True):
            model(torch.ones(2, device="xla")).sum().backward()


@program
def let_ddp_reorder_its_buckets() -> None:
    launch = importlib.import_module("quickmatch.distributed").launch
    launch(train_two_replicated_steps, processes=2, start_method="fork")


@program
def replace_checkpoints_atomically() -> None:
    checkpoint = importlib.import_module("torch.distributed.checkpoint")
    state = {"x": torch.ones(2).to("xla")}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(state, checkpoint_id=folder)
        with mock.patch("torch.save", side_effect=OSError), contextlib.suppress(BaseException):
            checkpoint.save(state, checkpoint_id=folder)
        checkpoint.load(state, checkpoint_id=folder)


@program
def describe_shards() -> None:
    importlib.import_module("torch_xla.distributed.spmd")
    assert torch.ones(2).to("xla").sharding_spec == ""


@program
def stay_on_the_cpu_when_asked() -> None:
    importlib.import_module("torch_xla")
    accelerate = importlib.import_module("accelerate")
    os.environ.pop("LOCAL_RANK", None)  # which an earlier test may have made a patch set
    assert accelerate.PartialState().device.type == "xla"
    accelerate.PartialState._reset_state()
    assert accelerate.PartialState(cpu=True).backend is None


@program
def let_trainer_shard() -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = importlib.import_module("transformers").TrainingArguments(folder, fsdp=True)
    assert arguments.fsdp_config["xla"]


@program
def register_with_lightning() -> None:
    trainer = importlib.import_module("pytorch_lightning").Trainer(accelerator="xla", logger=False)
    assert trainer.strategy.root_device.type == "xla"


@program
def follow_dlpack() -> None:
    assert numpy.from_dlpack(torch.ones(2).to("xla"), device="cpu").tolist() == [1, 1]


@program
def register_compile_backend() -> None:
    with mock.patch("importlib.metadata.entry_points"):  # as if pip had not installed Quickmatch
        torch.compile(torch.neg, backend="quickmatch")


@program
def replace_inductor_on_the_device() -> None:
    assert torch.compile(lambda x: x + 1)(torch.ones(1).to("xla")).item() == 2


@program
def register_inductor_timer() -> None:
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmarker.benchmark(torch.exp, (torch.ones(8).to("xla"),), {}, warmup=0, rep=0)
    assert graphs_run() > 1


@program
def finish_graphs_before_fork() -> None:
    running, results = threading.Event(), []

    def slow_copy(x: torch.Tensor) -> torch.Tensor:
        running.set()
        time.sleep(0.5)
        return x.clone()

    def run_graph() -> None:
        results.append(torch.ops.example.slow_copy(torch.ones(1).to("xla")))
        results[0].cpu()

    library = torch.library.Library("example", "DEF")
    library.define("slow_copy(Tensor x) -> Tensor")
    library.impl("slow_copy", slow_copy, "CPU")
    torch.library.register_fake("example::slow_copy", torch.empty_like, lib=library)
    threading.Thread(target=run_graph).start()
    running.wait()
    assert_in_child(lambda: results[0].item() == 1)


@program
def use_one_thread_after_fork() -> None:
    torch.set_num_threads(2)
    x = torch.ones(1 << 20).to("xla")
    (x + 1).cpu().sum()
    assert_in_child(lambda: (x + 1).cpu().sum().item() == 2 << 20)


@program
def copy_storages_to_other_processes() -> None:
    assert ForkingPickler.loads(ForkingPickler.dumps(torch.ones(2).to("xla"))).tolist() == [1, 1]


@program
def refuse_to_share_memory() -> None:
    try:
        torch.ones(2).to("xla").share_memory_()
    except RuntimeError:
        return
    raise AssertionError("it seemed to be shared")


@program
def report_uncaught_exceptions() -> None:
    from quickmatch.distributed import job

    rank = job.join(dist.HashStore(), 0, 2)
    sys.excepthook(ValueError, ValueError("bad batch"), None)
    assert rank.store.check(["failure"]) and b"bad batch" in rank.store.get("failure")


@program
def replace_env_rendezvous() -> None:
    from quickmatch import distributed

    def script(_: int, port: int) -> None:
        signal.setitimer(signal.ITIMER_REAL, patience)
        os.environ["MASTER_PORT"] = str(port)
        next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))

    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        distributed.launch(script, unserved.getsockname()[1:], processes=2, start_method="fork")


@program
def pass_hub_kernels_device_check() -> None:
    import kernels

    kernels.kernelize(torch.nn.Linear(1, 1).to("xla"), device="xla", mode=kernels.Mode.INFERENCE)


@program
def give_accelerate_a_local_rank() -> None:
    import accelerate

    os.environ.pop("LOCAL_RANK", None)  # which an earlier test may have made the patch set
    assert accelerate.PartialState().is_local_main_process


@program
def multiply_int8_on_the_device() -> None:
    from torchao.kernel import intmm

    ones = torch.ones(3, 3, dtype=torch.int8).to("xla")
    product = intmm.int_scaled_matmul(ones + ones, ones, torch.ones(3, 1).to("xla"))
    assert (product.sum().item(), graphs_run()) == (54, 1)


@program
def replay_quantized_linear_layers() -> None:
    import torchao.quantization as ao

    from quickmatch import metrics

    layer = torch.nn.Linear(32, 8).requires_grad_(False)
    ao.quantize_(layer, ao.Int8DynamicActivationInt8WeightConfig())
    x = torch.ones(2, 32).to("xla")
    layer.to("xla")(x)
    metrics.clear()
    layer(x)
    assert "xla::_int_mm" not in metrics.counters()


@program
def page_continuous_batches() -> None:
    import transformers

    from quickmatch import metrics

    config = transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).to("xla").generate_batch(
        [[1, 2]],
        transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=2, max_batch_tokens=8),
    )
    assert any("paged_attention" in name for name in metrics.counters())


@program
def serve_with_all_threads() -> None:
    from transformers.cli.serving import model_manager

    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(2)
    model_manager.set_torch_threads_for_serving(torch.device("xla"))
    assert torch.get_num_threads() == 2


@program
def take_norms_as_on_the_cpu() -> None:
    assert torch.ones(2, 2).half().to("xla").norm(dtype=torch.float32).item() == 2


@program
def construct_like_sparse_tensors() -> None:
    like = torch.eye(2).to_sparse().to("xla")
    made = like.new(like.indices(), 2 * like.values(), like.size())
    assert made.to_dense().tolist() == [[2, 0], [0, 2]]
    assert like.new().is_xla


@program
def cast_by_type_names() -> None:
    assert torch.arange(2).type(torch.ones(1).to("xla").type()).is_xla


@program
def allow_flex_attention() -> None:
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.ones(1, 1, 4, 16).to("xla")
    with torch.autocast("xla", torch.bfloat16):
        assert flex_attention(x, x, x).dtype == torch.bfloat16


@program
def flush_before_denormals_change() -> None:
    tiny = torch.full((4,), 1e-38).to("xla") / 8
    torch.set_flush_denormal(True)
    assert tiny.cpu().view(torch.int32).all()


@program
def trace_as_on_the_cpu() -> None:
    with torch._subclasses.FakeTensorMode():
        image = torch.ones(2, 5, 5, 3, device="xla").permute(0, 3, 1, 2)
        assert torch.conv2d(image, torch.ones(4, 3, 2, 2, device="xla")).stride(1) == 1


@program
def give_fake_tensors_an_index() -> None:
    with torch._subclasses.FakeTensorMode():
        assert torch.signal.windows.hann(3, device="xla").is_xla


def import_unpatched() -> ModuleType:
    sys.modules["quickmatch._patches"] = mock.Mock()
    package = importlib.import_module("quickmatch")
    del sys.modules["quickmatch._patches"], package._patches
    return importlib.import_module("quickmatch._patches")


def outcome(name: str, is_patched: bool) -> str:
    """Runs one program in a child process. Returns how it failed, or "" if it did not."""
    global patience
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(300)
            if not is_patched:
                patience = 0.5
                patches.PATCHES[name].apply = lambda *_: None
            patches.apply_on_import()
            PROGRAMS[name]()
        except BaseException:
            os.write(writer, traceback.format_exc()[-4000:].encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        failure = pipe.read()
    status = os.waitpid(child, 0)[1]
    return failure or (f"it ended with the wait status {status}" if status else "")


if __name__ == "__main__":
    patches = import_unpatched()
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    outcomes = {name: [outcome(name, True), outcome(name, False)] for name in PROGRAMS}
    print(json.dumps(outcomes))
