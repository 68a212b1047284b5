"""The interface of PyTorch/XLA."""

import collections
import copy
import dataclasses
import importlib.util
import json
import os
import pickle
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support import assert_as_eager, graphs_run, on_host, run_script, script_output
from torch_xla import amp, experimental
from torch_xla.experimental.custom_kernel import flash_attention
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.test import test_utils
from torch_xla.utils import checkpoint, serialization
from torch_xla.utils.utils import SampleGenerator


def test_there_is_one_device():
    assert torch.ones(1, device=torch_xla.device()).device == torch_xla.device(0)
    with pytest.raises(IndexError, match="xla:1"):
        torch_xla.device(1)
    assert (torch_xla.devices(), torch_xla.real_devices()) == ([xm.xla_device()], ["CPU:0"])
    assert (xm.xla_device_hw("xla"), xm.get_xla_supported_devices()) == ("CPU", ["xla:0"])
    assert (xr.world_size(), xr.global_device_count(), xr.addressable_device_count()) == (1, 1, 1)
    assert (xr.global_ordinal(), xr.local_ordinal(), xr.host_index()) == (0, 0, 0)
    with pytest.raises(ValueError, match="no TPU device"):
        xm.xla_device(devkind="TPU")


def test_lightnings_probes_find_no_tpu():
    from torch_xla._internal import tpu
    from torch_xla.experimental import tpu as older

    assert tpu.num_available_devices() == 0
    with pytest.raises(OSError):
        older.version()


def test_what_is_not_supported_says_so():
    with pytest.raises(AttributeError, match=r"xla_model\.ToXlaTensorArena is not supported by"):
        xm.ToXlaTensorArena()
    with pytest.raises(ImportError, match=r"xla_builder\.Op is not supported"):
        from torch_xla.core.xla_builder import Op  # noqa: F401
    with pytest.raises(ImportError, match=r"tf_saved_model_integration is not supported"):
        import torch_xla.tf_saved_model_integration  # noqa: F401
    assert not hasattr(xr, "nothing") and importlib.util.find_spec("torch_xla.nothing") is None


def test_metrics_report_what_a_step_did():
    met.clear_all()
    assert (met.counter_value("MarkStep"), met.metric_data("ExecuteTime")) == (None, None)
    for _ in range(2):
        result = torch.fft.rfft(torch.ones(3, 14).to("xla") + 1)
        torch_xla.sync()
    assert result[0, 0].item() == 28
    counts = {"MarkStep": 2, "UncachedCompile": 1, "CachedCompile": 1, "xla::add": 2}
    assert {name: met.counter_value(name) for name in counts} == counts
    assert met.executed_fallback_ops() == ["aten::_fft_r2c"]
    calls, total, samples = met.metric_data("ExecuteTime")
    assert (calls, total) == (2, sum(value for _, value in samples))
    assert "Counter: xla::add\n  Value: 2" in met.metrics_report()
    assert "Metric: TransferToDeviceTime\n  TotalSamples: 2" in met.short_metrics_report()
    assert "xla::add" not in met.short_metrics_report()


def test_views_have_their_storages_id():
    x, identity = torch.ones(4, device="xla"), torch_xla._XLAC._xla_get_tensor_id
    assert identity(x) == identity(x[1:]) != identity(x + 1)


def test_compile_is_a_wrapper_a_decorator_and_a_context_manager():
    def twice(x):
        return x * 2

    x = torch.ones(2).to("xla")
    for function in (torch_xla.compile(twice), torch_xla.compile(name="step")(twice)):
        for _ in range(2):
            pending, before = x + 1, graphs_run()
            result = function(pending)
            assert graphs_run() - before == 2
            assert (result.tolist(), graphs_run() - before) == ([4, 4], 2)
    with torch_xla.compile():
        x += 1
    before = graphs_run()
    assert (x.tolist(), graphs_run()) == ([2, 2], before)


@pytest.mark.parametrize(
    ("cut", "cause"),
    [
        (lambda x: x.sum().item(), "read on the host"),
        (lambda x: torch_xla.sync(), "a sync"),
        (lambda x: x.unique(), "aten::_unique2"),
    ],
)
def test_a_full_graph_refuses_a_graph_break_and_loses_nothing(cut, cause):
    x = torch.zeros(13).to("xla")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=cause), torch_xla.compile(full_graph=True):
            cut(x.add_(1))
    assert x[0].item() == 2


def test_a_full_graph_has_no_bound_and_raises_eagers_errors():
    x, before = torch.zeros(()).to("xla"), graphs_run()
    with torch_xla.compile(full_graph=True):
        for _ in range(9000):
            torch_xla.compile(torch.neg)(x)
        y = x + 1
        assert x.item() == 0  # it is not pending
    assert (graphs_run() - before, y.item()) == (1, 1)
    with pytest.raises(RuntimeError, match="must match"), torch_xla.compile(full_graph=True):
        x.expand(2).exp() + x.expand(3)


def test_too_many_different_graphs_raise():
    step = torch_xla.compile(lambda x, scale: x * scale, max_different_graphs=2)
    for size, scale in [(1, 2.0), (2, 3.0), (1, 4.0)]:
        step(torch.ones(size, device="xla"), scale)
    with pytest.raises(RuntimeError, match="max_different_graphs=2"):
        step(torch.ones(3, device="xla"), 2.0)
    with pytest.raises(RuntimeError, match="max_different_graphs=1"):
        for size in (1, 2):
            with torch_xla.compile(max_different_graphs=1):
                torch.ones(size, device="xla")


def test_eager_mode_runs_each_operation_outside_compile():
    x = torch.ones(2).to("xla")
    with experimental.eager_mode_context(True):
        before = graphs_run()
        (x + 1) * 2
        assert graphs_run() - before == 2
        torch_xla.compile(lambda: (x + 1) * 2)()
        assert graphs_run() - before == 3
    (x + 1) * 2
    assert graphs_run() - before == 3


def test_step_closures_run_in_order_after_the_sync():
    seen, x = [], torch.ones(()).to("xla")
    xm.add_step_closure(lambda y: seen.append(y.item()), args=(x + 1,))
    xm.add_step_closure(lambda: seen.append(threading.current_thread().name), run_async=True)
    before = graphs_run()
    assert not seen
    xm.mark_step(wait=True)
    assert (seen, graphs_run() - before) == ([2, "step-closures_0"], 1)
    xm.add_step_closure(lambda: 1 / 0, run_async=True)
    with pytest.raises(ZeroDivisionError):
        torch_xla.sync(wait=True)


def test_the_random_state_is_an_integer_that_can_be_gone_back_to():
    def draw():
        return torch.rand(4, device="xla").tolist()

    torch_xla.manual_seed(5)
    assert xm.get_rng_state() == 5
    first = draw()
    state = xm.get_rng_state()
    second = draw()
    xm.set_rng_state(torch.tensor(state).item())
    with xm.fork_rng():
        assert draw() == second
    assert draw() == second != first
    xm.set_rng_state(5)
    assert [draw(), draw()] == [first, second]  # asking for the state did not move it

    source = f"""
        import torch, torch_xla.core.xla_model as xm
        xm.set_rng_state({state})
        torch.rand(7)
        print(torch.rand(4, device="xla").tolist())
    """
    assert script_output(source) == str(second)


@pytest.mark.parametrize("save", [xm.save, serialization.save])
def test_a_checkpoint_loads_on_the_cpu_with_its_ties(save, tmp_path):
    weight, path = torch.arange(6.0, device="xla"), tmp_path / "model.pt"
    save({"all": weight, "part": [weight[2:]], "step": 3}, path)
    loaded = serialization.load(path)
    assert (loaded["all"].device.type, loaded["part"][0].tolist()) == ("cpu", [2, 3, 4, 5])
    assert loaded["all"][2:].data_ptr() == loaded["part"][0].data_ptr()
    with pytest.raises(Exception, match="lambda"):
        save({"bad": lambda: None}, path)
    assert (torch.load(path)["step"], list(tmp_path.iterdir())) == (3, [path])


def test_a_checkpoint_reaches_the_disk_before_it_replaces_the_last(tmp_path, monkeypatch):
    path, flushed = tmp_path / "model.pt", []
    monkeypatch.setattr(
        os, "fsync", lambda file: flushed.append((os.fstat(file).st_ino, path.exists()))
    )
    xm.save(torch.ones(2, device="xla"), path)
    assert flushed == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def through_a_file(data, path):
    serialization.save(data, path)
    return serialization.load(path)


def through_mesh_reduce(data, path):
    return xm.mesh_reduce("tag", data, lambda all: all[0])


class MakesADirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("carry", [through_a_file, through_mesh_reduce])
def test_numpy_numbers_are_unpickled_and_other_objects_are_not(carry, tmp_path):
    path, allowed = tmp_path / "data.pt", torch.serialization.get_safe_globals()
    data = {"loss": numpy.float32(0.5), "counts": numpy.eye(2, dtype=int), "done": numpy.True_}
    assert repr(carry(data, path)) == repr(data)
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        carry(MakesADirectory(tmp_path / "made"), path)
    assert not (tmp_path / "made").exists()
    with pytest.raises(ValueError, match="dtype object"):
        carry(numpy.array([None]), path)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


Pair = collections.namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


def test_a_loader_moves_any_nest_and_syncs_between_batches():
    x = torch.ones(2)
    packed = nn.utils.rnn.pack_sequence([x, x])
    batch = collections.UserDict(pair=Pair(x, "a"), more=[(x,), Record(x)], packed=packed)
    loader = pl.MpDeviceLoader(SampleGenerator(batch, 3), torch_xla.device())
    total, before = torch.zeros(2).to("xla"), graphs_run()
    for moved in loader:
        assert (type(moved), moved["pair"].label) == (collections.UserDict, "a")
        total += moved["pair"].x + moved["more"][0][0] + moved["more"][1].x
        assert (moved["packed"].data.is_xla, moved["packed"].batch_sizes.is_cpu) == (True, True)
    assert (len(loader), graphs_run() - before, total.tolist()) == (3, 3, [9, 9])
    assert batch["pair"].x is x

    parallel = pl.ParallelLoader([x] * 5, ["xla"], batches_per_execution=2)
    for moved in parallel.per_device_loader(torch_xla.device()):
        total += moved
    assert graphs_run() - before == 6


def test_memory_info_counts_tensors_with_values():
    before = xm.get_memory_info()
    (x,) = xm.send_cpu_data_to_device(torch.ones(1000), xm.xla_device())
    assert xm.is_xla_tensor(x)
    assert xm.get_memory_info(x.device)["bytes_used"] - before["bytes_used"] == 4000
    assert before["bytes_limit"] > before["bytes_used"]


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {"amsgrad": True})]
)
def test_syncfree_optimizers_skip_a_step_without_a_graph_break(name, options):
    expected = nn.Parameter(torch.ones(3))
    reference = getattr(torch.optim, name)([expected], lr=0.1, **options)
    weight = nn.Parameter(torch.ones(3).to("xla"))
    optimizer, hooks = getattr(amp.syncfree, name)([weight], lr=0.1, **options), []
    optimizer.register_step_post_hook(lambda *_: hooks.append(1))
    for found in (1.0, 0.0, 2.0, 0.0):
        with torch_xla.compile(full_graph=True):
            weight.grad = weight.detach() + (torch.inf if found else 1)
            optimizer.step(found_inf=torch.tensor([found]).to("xla"))
        if not found:
            expected.grad = expected.detach() + 1
            reference.step()
    assert_close(weight.cpu(), expected)
    assert len(hooks) == 4


def test_mixed_precision_steps_are_one_graph():
    layer = nn.Linear(4, 4).to("xla")
    optimizer, scaler = amp.syncfree.AdamW(layer.parameters()), amp.GradScaler(init_scale=4.0)
    weights = []
    for factor in (1.0, torch.inf):
        with torch_xla.compile(full_graph=True):
            with amp.autocast(torch_xla.device()):
                y = layer(torch.ones(2, 4, device="xla"))
            scaler.scale(y.float().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        weights.append(layer.weight.cpu())
    assert (y.dtype, scaler.get_scale(), torch.equal(*weights)) == (torch.bfloat16, 2.0, True)


def test_short_loops_and_checkpoints_have_gradients():
    layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def program(device):
        own, xs = copy.deepcopy(layers).to(device), torch.randn(4, 3).to(device).requires_grad_()
        hidden = checkpoint.checkpoint(lambda x: scan_layers(own, x), xs)
        if device == "cpu":
            last, sums = own[1](own[0](xs)).sum(0), own[1](own[0](xs)).cumsum(0)
        else:
            last, ys = scan(lambda c, x: (c + x["h"], [c + x["h"]]), 0, {"h": hidden})
            (sums,) = ys
        return last, sums, torch.autograd.grad(sums.square().sum(), xs)

    assert_as_eager(program)
    with pytest.raises(ValueError, match="one length"):
        scan(lambda c, x: (c, x), 0, [torch.ones(2), torch.ones(3)])


@pytest.mark.parametrize("has_extras", [False, True])
def test_flash_attention(has_extras):
    q, k, v, bias = torch.randn(4, 2, 2, 6, 6).unbind()
    segments = torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    scores, hidden = q @ k.mT, torch.ones(6, 6, dtype=torch.bool).triu(1)
    extras = {}
    if has_extras:
        scores, hidden = (
            scores + bias,
            hidden | (segments[:, None, :, None] != segments[:, None, None]),
        )
        extras = {"ab": bias, "q_segment_ids": segments, "kv_segment_ids": segments}
    expected = F.softmax((scores * 0.3).masked_fill(hidden, -torch.inf), -1) @ v
    qkv, extras = xm.send_cpu_data_to_device([(q, k, v), extras], "xla")
    assert_close(on_host(flash_attention(*qkv, causal=True, sm_scale=0.3, **extras)), expected)


def test_sharding_on_one_device_checks_its_arguments():
    x, mesh = torch.ones(2, 2, device="xla"), xs.Mesh([0], (1, 1), ("data", "model"))
    assert xs.mark_sharding(x, mesh, (("data", "model"), None)) is x
    assert xs.get_1d_mesh("data").shape() == {"data": 1}
    for spec, message in [
        (("data",), "each of 2"),
        (("rows", None), "no axis"),
        ((0, "data"), "twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            xs.mark_sharding(x, mesh, spec)


def test_a_trace_has_the_users_names_and_the_kernels(tmp_path):
    with pytest.warns(UserWarning, match="no profiler server"):
        xp.start_server(9012)
    xp.start_trace(tmp_path)
    with xp.StepTrace("train", step_num=1):
        kept = xp.trace_me("inner")(torch.exp)(torch.ones(3).to("xla"))
    xp.stop_trace()
    (path,) = tmp_path.iterdir()
    names = {event.get("name") for event in json.loads(path.read_text())["traceEvents"]}
    assert {"train", "inner", "quickmatch::kernel[exp]"} <= names and kept.is_xla


def test_progress_lines(capsys):
    tracker = xm.RateTracker()
    tracker.add(10)
    assert tracker.rate() > 0 and tracker.global_rate() > 0
    test_utils.print_training_update("xla:0", 7, torch.tensor(0.5), 1.0, 2.0, epoch=1)
    test_utils.print_test_update("xla:0", 99.0)
    printed = capsys.readouterr().out
    assert (
        "| Training Device=xla:0/0 Epoch=1 Step=7 Loss=0.50000 Rate=1.00 GlobalRate=2.00" in printed
    )
    assert "| Test Device=xla:0/0 Accuracy=99.00 Time=" in printed


def test_settings_may_follow_the_import_and_a_bad_one_lists_the_good(tmp_path):
    finished = run_script(
        f"""
        import os, sys, torch, torch_xla, torch_xla.core.xla_model as xm, quickmatch.backends
        assert not quickmatch.backends.is_started() and "torch._dynamo" not in sys.modules
        for name, good in [("PJRT_DEVICE", "CPU"), ("PT_XLA_DEBUG_LEVEL", "1")]:
            try:
                torch_xla.device()
            except ValueError as error:
                print(error)
            os.environ[name] = good
        os.environ.update(XLA_SAVE_TENSORS_FILE=r"{tmp_path}/graphs", XLA_USE_BF16="1")
        torch_xla.runtime.initialize_cache(r"{tmp_path}/cache")
        for size in (2, 2, 3):
            torch.ones(size).to(torch_xla.device()).tanh().cpu()
        print(torch_xla.runtime.get_num_cached_compilation_graph())
        """,
        PJRT_DEVICE="ABACUS",
        PT_XLA_DEBUG_LEVEL="loud",
    )
    device, level, cached = finished.stdout.splitlines()
    assert "ABACUS" in device and "CPU" in device and "0, 1 or 2" in level and cached == "2"
    assert finished.stderr.count("XLA_USE_BF16 does nothing") == 1
    assert finished.stderr.count("flushed at <string>:13: a value was read") == 2
    assert "aten::tanh takes f32[3], and took f32[2]" in finished.stderr
    assert (tmp_path / "graphs.0").read_text().count("tanh(") == 3
    assert list((tmp_path / "cache" / "quickmatch").iterdir())
