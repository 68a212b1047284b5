"""SPMD. test_pjrt.py runs these on four devices of a plugin, and here they run on one."""

import copy
import functools
import os
import signal

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

import quickmatch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support import count
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.distributed.spmd.debugging import visualize_tensor_sharding
from torch_xla.experimental import distributed_checkpoint as xc
from torch_xla.experimental.scan import scan
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

ON_PLUGIN = "PJRT_LIBRARY_PATH" in os.environ
MESH = xs.Mesh(numpy.arange(4), (2, 2), ("fsdp", "model"))


@pytest.fixture(autouse=True)
def spmd(monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "4")
    monkeypatch.setenv("XLA_USE_SPMD", os.environ.get("XLA_USE_SPMD", "0"))
    xr.use_spmd()


def assert_share_on_each_device(tensor, share):
    if ON_PLUGIN:
        assert quickmatch._C.placement_of(tensor)[2] == [tensor.nbytes * share] * 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 4, 32, dropout=0, batch_first=True)
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.layers = nn.Sequential(layer, copy.deepcopy(layer))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


BATCHES = torch.randint(20, (6, 4, 8), generator=torch.Generator().manual_seed(0))


def losses_of(model, optimizer, batches):
    losses = []
    for tokens in batches:
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(tokens).transpose(1, 2), tokens.flip(1)))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def loader(batches):
    return MpDeviceLoader(batches, "xla", input_sharding=xs.ShardingSpec(MESH, ("fsdp", None)))


@functools.cache
def eager_losses():
    model = Transformer()
    return losses_of(model, adam(model), BATCHES)


def test_a_transformer_trains_on_a_mesh_and_each_device_holds_only_its_shard():
    assert xr.global_runtime_device_count() == xr.addressable_runtime_device_count() == 4
    model = Transformer().to("xla")
    matrices = [each for each in model.parameters() if each.dim() == 2]
    for matrix in matrices:
        xs.mark_sharding(matrix, MESH, ("model", "fsdp"))
    optimizer = adam(model)
    losses = losses_of(model, optimizer, loader(BATCHES[:4]))
    compiled = count("PluginCompile")
    losses += losses_of(model, optimizer, loader(BATCHES[4:]))
    assert losses == pytest.approx(eager_losses(), abs=1e-4) and count("PluginCompile") == compiled
    for matrix in matrices:
        assert matrix.sharding_spec == "{devices=[2,2]0,2,1,3}"
        for tensor in (matrix, optimizer.state[matrix]["exp_avg_sq"]):
            assert_share_on_each_device(tensor, 1 / 4)


def fully_sharded():
    layers = {nn.TransformerEncoderLayer}
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=layers)
    model = SpmdFullyShardedDataParallel(Transformer(), mesh=MESH, auto_wrap_policy=policy)
    return model, adam(model)


def test_a_fully_sharded_model_resumes_from_the_managers_checkpoint(tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    manager = xc.CheckpointManager(tmp_path, save_interval=2, max_to_keep=2)
    model, optimizer = fully_sharded()
    for step in range(4):
        losses_of(model, optimizer, loader(BATCHES[step : step + 1]))
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        assert manager.save_async(step, state) == (step != 1)
    signal.signal(signal.SIGTERM, handler)
    manager.join()
    assert manager.all_steps() == [2, 3]

    model, optimizer = fully_sharded()
    state = {"model": model.state_dict(), "optimizer": xc.prime_optimizer(optimizer).state_dict()}
    manager.restore(3, state)
    optimizer.load_state_dict(state["optimizer"])
    losses = losses_of(model, optimizer, loader(BATCHES[4:]))
    assert losses == pytest.approx(eager_losses()[4:], abs=1e-4)
    assert_share_on_each_device(model.head.weight, 1 / 2)
    assert_share_on_each_device(optimizer.state[model.head.weight]["exp_avg"], 1 / 2)
    with pytest.raises(FileNotFoundError, match=r"checkpoints of \[2, 3\], not of 0"):
        manager.restore(0, state)


def test_a_checkpoint_loads_under_another_sharding(tmp_path):
    values = torch.arange(32.0).view(4, 8)
    saved = xs.mark_sharding(values.to("xla"), MESH, (0, 1))
    loaded = xs.mark_sharding(torch.zeros(4, 8, device="xla"), MESH, (None, (1, 0)))
    dcp.save({"x": saved}, checkpoint_id=tmp_path, planner=xc.SPMDSavePlanner())
    dcp.load({"x": loaded}, checkpoint_id=tmp_path, planner=xc.SPMDLoadPlanner())
    assert torch.equal(loaded.cpu(), values) and loaded.sharding_spec == "{devices=[1,4]0,2,1,3}"


@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_uneven_shards_are_padded_and_survive_updates(is_pending, is_transposed):
    values = torch.arange(15.0).view(3, 5).T if is_transposed else torch.arange(15.0).view(5, 3)
    tensor = values.to("xla") * 1 if is_pending else values.to("xla")
    assert not isinstance(values.to("xla"), xs.XLAShardedTensor)
    assert xs.mark_sharding(tensor, MESH, ("model", "fsdp")) is tensor
    torch_xla.sync()
    shards = tensor.add_(1).local_shards
    assert isinstance(tensor, xs.XLAShardedTensor) and tensor.global_tensor is tensor
    assert shards[1].indices == [slice(3, 5), slice(0, 2)] and shards[1].data.shape == (3, 2)
    assert torch.equal(shards[1].unpadded_data, values[3:, :2] + 1)
    shards[1].unpadded_data = -1
    tensor.load_local_shards_(shards)
    assert tensor.sum().item() == (values + 1).sum() - (values[3:, :2] + 2).sum()
    assert xs.clear_sharding(tensor).sharding_type == xs.ShardingType.REPLICATED


def test_shardings_are_drawn_copied_and_given_to_gradients(capsys):
    x = torch.ones(4, 6, device="xla", requires_grad=True)
    y = xs.mark_sharding_with_gradients(x * 2, MESH, (None, "fsdp"))
    y.square().sum().backward()
    assert y.sharding_spec == "{devices=[1,2,2]0,1,2,3 last_tile_dim_replicate}"
    assert x.grad.sum().item() == 8 * 24
    assert_share_on_each_device(x.grad, 1 / 2)
    visualize_tensor_sharding(xs.shard_as(y, torch.zeros(4, 6).to("xla"))[1])
    assert capsys.readouterr().out.splitlines()[1] == "| device 0, 1 | device 2, 3 |"


def test_a_loop_and_a_fallback_take_sharded_tensors():
    values = torch.arange(96.0).view(12, 8)
    rows = xs.mark_sharding(values.to("xla"), MESH, (None, ("fsdp", "model")))
    _, sums = scan(lambda total, row: (total + row, total + row), rows[0] * 0, rows)
    assert torch.equal((-sums).cummin(0).values.cpu(), -values.cumsum(0))


def test_dtensors_spelling_shards_in_one_process():
    mesh = DeviceMesh("xla", [[0, 1], [2, 3]])
    tensor = distribute_tensor(torch.ones(4, 2), mesh, [Replicate(), Shard(0)])
    assert tensor.sharding_spec == "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"


def test_meshes_check_their_devices_and_axes():
    assert xs.Mesh(numpy.arange(4)[::-1], (4,)).device_ids.tolist() == [3, 2, 1, 0]
    hybrid = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2))
    assert hybrid.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    with pytest.raises(ValueError, match="each of the devices 0 to 1 once"):
        xs.Mesh([0, 0], (2,))
    with pytest.raises(ValueError, match="has no axis 'data'"):
        xs.ShardingSpec(MESH, ("data",))
    with pytest.raises(AttributeError, match="enable_manual_sharding is not supported"):
        xs.enable_manual_sharding()
    if ON_PLUGIN:
        with pytest.raises(ValueError, match="mesh has 2 devices, but this process has 4"):
            xs.mark_sharding(torch.ones(2, device="xla"), xs.Mesh([0, 1], (2,)), (0,))
