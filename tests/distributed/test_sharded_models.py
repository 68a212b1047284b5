"""PyTorch's own DeviceMesh, DTensor, FSDP, tensor parallelism and checkpoints, on the device."""

import functools
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

import quickmatch
import torch_xla
import torch_xla.core.xla_model as xm
from quickmatch import distributed
from quickmatch.distributed import process_group
from ranks import on_ranks, own_batch, run_ranks, train, train_eagerly, whole_batch
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, width=7, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(23, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.classify = nn.Linear(width, 5)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.classify(self.blocks(self.embed(tokens).mean(1))), labels)


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def sharded(model, **options):
    process_group.ensure_default()
    for part in (*model.blocks, model):
        fully_shard(part, **options)
    return model


def trained_eagerly(steps, max_norm=None, **size):
    model = Model(**size)
    train_eagerly(model, momentum(model), range(steps), max_norm)
    return model.state_dict()


def assert_whole_weights(model, expected):
    state = model.state_dict().items()
    whole = {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).cpu() for k, v in state}
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=2e-5)


@on_ranks(2)
def test_dtensors_compute_and_draw_by_shard():
    mesh = dist.init_device_mesh("xla", (2,))
    torch.manual_seed(distributed.rank())  # rank 0's values and seed count
    a, b = torch.arange(15.0).view(5, 3) + distributed.rank(), torch.ones(3, 4)
    product = distribute_tensor(a, mesh, [Shard(1)]) @ distribute_tensor(b, mesh, [Shard(0)])
    assert product.to_local().is_xla
    assert torch.equal(product.full_tensor().cpu(), torch.arange(15.0).view(5, 3) @ b)
    rows = distribute_tensor(torch.zeros(2, 64), mesh, [Shard(0)]).normal_().full_tensor()
    copies = distribute_tensor(torch.zeros(64), mesh, [Replicate()]).normal_().to_local()
    assert not torch.equal(*rows) and torch.equal(*distributed.all_gather(copies[None], 0))


@pytest.mark.parametrize(("size", "width"), [(2, 512), (3, 7)])  # large collectives overlap
@on_ranks()
def test_fully_shard_trains_as_one_eager_process_does(size, width):
    model = sharded(Model(width))
    train(model, momentum(model), range(4))
    assert model.embed.weight.to_local().is_xla
    assert_whole_weights(model, trained_eagerly(4, width=width))


@on_ranks(2)
def test_gathered_weights_are_freed_and_the_next_gather_starts_first():
    model = sharded(Model(512, depth=12))
    weights = sum(each.numel() * 4 for each in model.parameters())
    with torch.no_grad():
        before = torch.xla.memory_allocated()
        torch.xla.reset_peak_memory_stats()
        with torch.profiler.profile() as profile:
            model(*own_batch(0)).item()
        assert torch.xla.max_memory_allocated() - before < weights * 0.7
    kernels = [each.name for each in profile.events() if "quickmatch::kernel" in each.name]
    steps = "".join(
        "w" if "gather_wait" in name else "s" if "gather" in name else "m" * ("mm" in name)
        for name in kernels
    )
    assert "swmm" * 8 in steps.replace("wmms", "swmm") and steps.index("w") > steps.index("ss")


@on_ranks(2)
def test_a_bad_label_on_one_rank_fails_the_step_on_both_and_training_goes_on():
    model = sharded(Model(512))
    optimizer, (tokens, labels) = momentum(model), own_batch(0)
    model(tokens, labels + 9 * distributed.rank()).backward()
    with pytest.raises(IndexError, match="out of bounds"):
        quickmatch.sync()
    optimizer.zero_grad()
    train(model, optimizer, range(2))
    assert_whole_weights(model, trained_eagerly(2, width=512))


@on_ranks(4)
def test_replicas_of_shards_train_in_mixed_precision():
    mesh = dist.init_device_mesh("xla", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = sharded(Model(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float64))
    train(model, momentum(model), range(3))
    assert_whole_weights(model, trained_eagerly(3))


@on_ranks(2)
def test_tensor_parallelism_trains_as_eager_does():
    model, mesh = Model(8).to("xla"), dist.init_device_mesh("xla", (2,))
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    for block in model.blocks:
        parallel.parallelize_module(block, mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False)
    for step in range(3):
        model(*(each.to("xla") for each in whole_batch(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.blocks[0].up.weight.to_local().shape == (8, 8)
    assert_whole_weights(model, trained_eagerly(3, width=8))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_twice_and_die(index, path):
    model = sharded(Model())
    optimizer = momentum(model)
    for steps in ([0], [1]):
        train(model, optimizer, steps)
        dcp.save(state_of(model, optimizer), checkpoint_id=path)
    train(model, optimizer, [2])

    class Dies(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            if index == 1 and "momentum" in item.index.fqn and item.tensor_data:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().resolve_data(item)

    dcp.save(state_of(model, optimizer), checkpoint_id=path, planner=Dies())


def resume(index, path):
    model = sharded(Model())
    optimizer = momentum(model)
    dcp.load(state := state_of(model, optimizer), checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, optimizer, range(2, 4))
    assert_whole_weights(model, trained_eagerly(4))
    dcp.save(state_of(model, optimizer), checkpoint_id=path)


def test_a_checkpoint_survives_a_killed_rank_and_resumes_on_more_ranks(tmp_path):
    with pytest.raises(Exception, match="SIGKILL"):
        run_ranks(2, save_twice_and_die, tmp_path)
    run_ranks(3, resume, tmp_path)
    assert len(list(tmp_path.glob("*.distcp"))) == 3


def wrapped(model):
    return fsdp.XlaFullyShardedDataParallel(
        model,
        auto_wrap_policy=functools.partial(
            transformer_auto_wrap_policy, transformer_layer_cls={Block}
        ),
        auto_wrapper_callable=lambda part, **options: fsdp.XlaFullyShardedDataParallel(
            fsdp.checkpoint_module(part), **options
        ),
        pin_layout_in_collective_ops=False,
    )


@on_ranks(3)
def test_torch_xlas_wrapper_clips_saves_resumes_and_consolidates(tmp_path):
    def run(model, optimizer, steps):
        for step in steps:
            model(*own_batch(step)).backward()
            model.clip_grad_norm_(0.5)
            xm.optimizer_step(optimizer, barrier=True)
            optimizer.zero_grad()

    def save(model, optimizer):
        state = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
        xm.save({**state, "optimizer": optimizer.state_dict()}, path, master_only=False)
        xm.rendezvous("saved")

    path = tmp_path / f"[a]-{distributed.rank()}.pth"
    model, second = wrapped(Model()), wrapped(Model())
    run(model, optimizer := momentum(model), range(2))
    save(model, optimizer)
    saved = torch.load(path)
    second.load_state_dict(saved["model"])
    (optimizer := momentum(second)).load_state_dict(saved["optimizer"])
    run(second, optimizer, range(2, 4))
    save(second, optimizer)
    prefix = str(tmp_path / "[a]-")
    whole, _ = fsdp.consolidate_sharded_model_checkpoints(prefix, save_model=False)
    torch.testing.assert_close(whole, trained_eagerly(4, max_norm=0.5), rtol=1e-4, atol=2e-5)
    with pytest.raises(ValueError, match=r"3 shards, but the files are of the ranks \[0, 1\]"):
        fsdp.consolidate_sharded_model_checkpoints(prefix, "[01].pth")


@on_ranks(2)
def test_collectives_stay_in_a_full_graph_compile():
    @torch.compile(backend="openxla", fullgraph=True)
    def combine(x):
        gathered = xm.all_gather(xm.all_reduce("sum", x))
        return xm.reduce_scatter("sum", gathered, 0.5, 0, 2) + 1

    assert combine(torch.arange(2.0, device="xla") + distributed.rank()).tolist() == [2, 4]


@on_ranks(2)
def test_the_rest_of_xla_models_collectives():
    rank, x = distributed.rank(), torch.arange(2.0, device="xla")
    if rank == 0:
        xm.send(x + 5, channel_id=3)
    else:
        assert xm.recv(torch.empty_like(x), channel_id=3).tolist() == [5, 6]
    assert xm.xla_rendezvous(bytes([rank])) == [b"\0", b"\1"]
    assert xm.do_on_ordinals(lambda t: t.device.type, (x,), [1]) == [None, "cpu"][rank]
    assert xm.all_gather_bucketized([x + rank], bucket_cap_mb=1)[0].tolist() == [0, 1, 1, 2]
    assert xm.reduce_scatter_bucketized("sum", [x], 1.0, 0, 2)[0].tolist() == [2 * rank]
    xm.all_reduce_bucketized_gradients([gradient := x + rank], 0.5, None, False)
    assert gradient.tolist() == [0.5, 1.5] and xm.xla_replication_devices() == ["CPU:0", "CPU:1"]
    weight, own = torch.arange(12.0).view(3, 4), torch.arange(8.0).view(4, 2) * (rank + 1)
    share = weight.chunk(2, 1)[rank].to("xla")
    product = torch_xla.core.functions.distributed_mm(share, own.to("xla"), split=2)
    assert torch.equal(product.cpu(), weight @ own)
