"""A ZeRO checkpoint resumes exactly, at any world size, and a failed save costs nothing."""

import io
import json
import shutil
import signal
import zipfile
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.multiprocessing import ProcessExitedException
from torch.testing import assert_close

from quickmatch import distributed
from quickmatch.distributed import (
    ZeroOptimizer,
    consolidate_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from ranks import (
    Classifier,
    assert_same_weights,
    on_ranks,
    run_ranks,
    train,
    train_eagerly,
    weights,
)
from support import ROOT
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

# Written by `resume_and_train(0, directory, 2)` on two ranks.
VERSION_1 = ROOT / "tests/data/zero_checkpoint_v1"


def fresh(dtype=torch.float32):
    model = Classifier("xla", dtype)
    return model, ZeroOptimizer(model.parameters(), optim.AdamW, lr=0.01)


def eager_after(steps):
    model = Classifier()
    optimizer = optim.AdamW(model.parameters(), 0.01)
    train_eagerly(model, optimizer, range(steps))
    return model, optimizer


def resume_and_train(index, directory, stop):
    model, optimizer = fresh()
    is_there = (directory / "checkpoint.json").exists()
    start = load_checkpoint(directory, model, optimizer)["step"] if is_there else 0
    train(model, optimizer, range(start, stop))
    assert_same_weights(model, eager_after(stop)[0])
    save_checkpoint(directory, model, optimizer, {"step": stop})


def test_a_checkpoint_of_version_1_resumes_at_other_world_sizes_and_unsharded(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    run_ranks(3, resume_and_train, tmp_path, 4)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["checkpoint.json", "save-2"]

    whole = consolidate_checkpoint(tmp_path)
    reference, eager = eager_after(4)
    assert whole["extra"] == {"step": 4}
    assert_close(whole["optimizer"]["state"], eager.state_dict()["state"], rtol=1e-4, atol=1e-6)
    model = Classifier()
    optimizer = optim.AdamW(model.parameters())
    model.load_state_dict(whole["model"])
    optimizer.load_state_dict(whole["optimizer"])
    train_eagerly(model, optimizer, range(4, 6))
    train_eagerly(reference, eager, range(4, 6))
    assert_same_weights(model, reference)

    resume_and_train(0, tmp_path, 6)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


@on_ranks(2)
def test_resuming_is_exact_with_master_weights_dropout_and_buffers(tmp_path):
    def make(seed):
        model = Classifier("xla", torch.bfloat16)
        model.norm = nn.Sequential(nn.BatchNorm1d(31), nn.Dropout(0.2)).to("xla", torch.bfloat16)
        torch.manual_seed(seed + distributed.rank())
        zero = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW)
        return model, zero

    def outcome(model, optimizer):
        train(model, optimizer, range(3, 6))
        shard = optimizer.state_dict()
        return through_a_file(
            [model.state_dict(), shard["base_state"], shard["sharded_master_weights"]]
        )

    model, optimizer = make(0)
    train(model, optimizer, range(3))
    save_checkpoint(tmp_path, model, optimizer)
    saved, shard = through_a_file([model.state_dict(), optimizer.state_dict()])
    random = torch.get_rng_state()
    expected = outcome(model, optimizer)

    model, optimizer = make(10)
    load_checkpoint(tmp_path, model, optimizer)
    assert_close(outcome(model, optimizer), expected, rtol=0, atol=0)

    file = io.BytesIO()
    torch.save(shard, file)
    shards = [
        torch.load(io.BytesIO(each)) for each in distributed.all_gather_bytes(file.getvalue())
    ]
    for state in (shard, distributed.consolidate(shards)):
        model, optimizer = make(20)
        optimizer.load_state_dict(state)
        model.load_state_dict(saved)
        torch.set_rng_state(random)
        assert_close(outcome(model, optimizer), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="consolidate the state dicts of all ranks"):
        optimizer.load_state_dict(shards[1 - distributed.rank()])


def fail_to_save(index, directory):
    model, optimizer = fresh()
    load_checkpoint(directory, model, optimizer)
    train(model, optimizer, [2])
    with (
        mock.patch("os.fsync", side_effect=OSError("No space left") if index == 1 else None),
        pytest.raises((OSError, RuntimeError), match="No space left"),
    ):
        save_checkpoint(directory, model, optimizer)
    with pytest.raises((ValueError, RuntimeError), match="only tensors and plain Python values"):
        save_checkpoint(directory, model, optimizer, extra=nn.ReLU())
    if index == 0:
        assert sorted(entry.name for entry in directory.iterdir()) == ["checkpoint.json", "save-1"]
    with mock.patch("os.replace", lambda *_: signal.raise_signal(signal.SIGKILL)):
        save_checkpoint(directory, model, optimizer)


def test_a_save_that_fails_or_is_killed_leaves_the_last_checkpoint(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ProcessExitedException, match="rank 0 was killed by SIGKILL"):
        run_ranks(2, fail_to_save, tmp_path)
    assert consolidate_checkpoint(tmp_path)["extra"] == {"step": 2}
    resume_and_train(0, tmp_path, 3)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["checkpoint.json", "save-3"]


def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    model, optimizer = fresh()
    before = weights(model)
    with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
        load_checkpoint(tmp_path, model, optimizer)
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)

    fewer = ZeroOptimizer(model.hidden.parameters(), optim.AdamW)
    with pytest.raises(ValueError, match="has 8 parameters, and the optimizer has 2"):
        load_checkpoint(tmp_path, model, fewer)
    other = Classifier("xla")
    other.hidden = nn.Linear(7, 30).to("xla")
    with pytest.raises(ValueError, match=r"hidden.weight has the shape \[30, 7\]"):
        load_checkpoint(tmp_path, other, optimizer)
    with pytest.raises(
        ValueError, match="has version 2, and this Quickmatch reads up to version 1"
    ):
        optimizer.load_state_dict({**optimizer.state_dict(), "version": 2})

    shard = tmp_path / "save-1" / "rank-1.pt"
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"rank-1\.pt is damaged"):
        load_checkpoint(tmp_path, model, optimizer)
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    for call in (load_checkpoint, save_checkpoint):
        with pytest.raises(ValueError, match="has version 2"):
            call(tmp_path, model, optimizer)
    assert_close(weights(model), before, rtol=0, atol=0)
    assert not optimizer.base_optimizer.state


@pytest.mark.parametrize("name", ["common.pt", "rank-0.pt", "rank-1.pt"])
def test_a_damaged_file_is_refused_by_its_name(name, tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "save-1" / name
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        records = sorted((archive.read(each) for each in archive.namelist()), key=len)[-3:]
    damaged = [whole[: len(whole) // 2], b""]
    for record in records:
        damaged.append(bytearray(whole))
        damaged[-1][whole.index(record) + len(record) // 2] ^= 4
    for contents in damaged:
        path.write_bytes(contents)
        for load in (
            lambda: load_checkpoint(tmp_path, *fresh()),
            lambda: consolidate_checkpoint(tmp_path),
        ):
            with pytest.raises(ValueError, match=f"{name} is damaged"):
                load()
