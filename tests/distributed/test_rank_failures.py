"""What one rank's failure does to the others."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.testing import assert_close

import quickmatch
from quickmatch import distributed
from quickmatch.distributed import Group, ZeroOptimizer, load_checkpoint, save_checkpoint
from ranks import (
    CLASSES,
    Classifier,
    assert_same_on_all_ranks,
    assert_same_weights,
    on_ranks,
    own_batch,
    run_ranks,
    start_ranks,
    train,
    train_eagerly,
    weights,
)
from support import count


def look_up(index):
    return torch.arange(3.0, device="xla")[torch.tensor([index]).to("xla")]


@on_ranks(3)
def test_a_bad_label_on_one_rank_skips_the_step_on_all():
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    reference = Classifier()
    train_eagerly(reference, optim.SGD(reference.parameters(), **settings), [0, 2], max_norm=9)
    for shards in (False, True):
        model = Classifier("xla")
        if shards:
            optimizer = ZeroOptimizer(model.parameters(), optim.SGD, max_norm=9, **settings)
        else:
            optimizer = optim.SGD(model.parameters(), **settings)
        train(model, optimizer, [0], averages=not shards)
        before = weights(model)

        tokens, labels = own_batch(1)
        loss = model(tokens, labels + CLASSES * (distributed.rank() == 1))
        if distributed.rank() == 2:
            loss.item()
        loss.backward()
        if not shards:
            distributed.average_gradients(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        whose = "" if distributed.rank() == 1 else "rank 1 failed: "
        with pytest.raises(IndexError, match=rf"^{whose}Target \d is out of bounds"):
            quickmatch.sync()
        assert_close(weights(model), before, rtol=0, atol=0)

        train(model, optimizer, [2], averages=not shards)
        assert_same_weights(model, reference)


@on_ranks(2)
def test_a_failure_that_no_collective_depends_on_costs_no_step():
    """The other rank cannot know of it, and so has updated its weights."""
    reference, model = Classifier(), Classifier("xla")
    train_eagerly(reference, optim.AdamW(reference.parameters(), 0.01), range(3))
    optimizer, fails = optim.AdamW(model.parameters(), 0.01), distributed.rank() == 0
    for step in range(3):
        metric = look_up(7 if fails and step == 0 else 0)
        model(*own_batch(step)).backward()
        distributed.average_gradients(model.parameters())
        metric = metric + look_up(7 if fails and step == 1 else 0)
        optimizer.step()
        optimizer.zero_grad()
        if fails and step < 2:
            with pytest.raises(IndexError, match="index 7 is out of bounds"):
                quickmatch.sync()
        quickmatch.sync()
    assert_same_weights(model, reference)
    assert count("CollectiveBytesSent") < 4 * sum(w.nbytes for w in weights(model)) + 100


@on_ranks(2)
def test_a_failed_collective_keeps_what_came_before_and_fails_those_after():
    rank = distributed.rank()
    total = torch.zeros(1).to("xla")
    total += distributed.all_reduce(look_up(1))
    bad = look_up(7 * rank)
    made = total * 2
    total += 1
    failed = distributed.all_reduce(bad)
    made += 1
    total += distributed.all_gather(look_up(1)).sum()
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        quickmatch.sync()
    assert (total.item(), made.item()) == (3, 4)
    with pytest.raises(IndexError):
        failed.item()
    assert distributed.all_reduce(total).item() == 6


@on_ranks(2)
def test_ranks_that_disagree_are_told_how():
    rank, x = distributed.rank(), torch.ones(4, device="xla")
    model = Classifier("xla")
    model.norm.weight.grad, model.norm.bias.grad = [x.new_ones(31), None][:: 1 - 2 * rank]
    for call, words in [
        (lambda: distributed.all_reduce(x[rank:]), r"rank 0 called .* \[4\], and rank 1 .* \[3\]"),
        (lambda: distributed.all_reduce(x, ["sum", "max"][rank]), r"\(sum\).*\(max\)"),
        (lambda: distributed.all_gather(x.int() if rank else x), "of Float.*of Int"),
        (lambda: distributed.broadcast(x, rank), "from rank 0.*from rank 1"),
        (lambda: distributed.barrier() if rank else distributed.all_reduce(x), "a barrier"),
        (lambda: distributed.permute(x, [(rank, 1 - rank)]), "how much each sends"),
        (lambda: distributed.average_gradients(model.parameters()), "the gradients"),
    ]:
        with pytest.raises(dist.DistError, match=words):
            call()
            quickmatch.sync()
    assert distributed.all_reduce(x).tolist() == [2] * 4


@on_ranks(2)
def test_ctrl_c_while_waiting_for_a_rank_loses_nothing(tmp_path):
    x = torch.ones(2).to("xla")
    distributed.all_reduce_([x])
    if distributed.rank() == 1:
        quickmatch.sync()
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.01)
    distributed.all_reduce_([x])
    if distributed.rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt():
            while count("CollectiveBytesSent") == 0:
                time.sleep(0.01)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            quickmatch.sync()
        (tmp_path / "interrupted").touch()
    distributed.all_reduce_([x])
    assert x.tolist() == [8, 8]
    assert count("CollectiveBytesSent") == 3 * x.nbytes


def raise_an_error():
    raise ValueError("the data is bad")


def kill_self():
    signal.raise_signal(signal.SIGKILL)


def exit_with_3():
    sys.exit(3)


def train_with_checkpoints(index, directory, disaster):
    model = Classifier("xla")
    optimizer = ZeroOptimizer(model.parameters(), optim.AdamW, lr=0.01)
    is_there = (directory / "checkpoint.json").exists()
    try:
        for step in range(load_checkpoint(directory, model, optimizer) if is_there else 0, 6):
            if disaster and (index, step) == (1, 3):
                (directory / "when").touch()
                disaster()
            train(model, optimizer, [step])
            if step == 1:
                save_checkpoint(directory, model, optimizer, step + 1)
    except dist.DistBackendError as error:
        (directory / f"error-{index}").write_text(str(error))
        raise
    assert_same_on_all_ranks(model.parameters())
    torch.save(weights(model), directory / f"weights-{index}")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("undisturbed")
    run_ranks(3, train_with_checkpoints, directory, None)
    return torch.load(directory / "weights-0")


@pytest.mark.parametrize(
    ("disaster", "error", "launcher_says", "ranks_say"),
    [
        (
            raise_an_error,
            ProcessRaisedException,
            "(?s)rank 1 raised.*raise_an_error",
            "data is bad",
        ),
        (kill_self, ProcessExitedException, "rank 1 was killed by SIGKILL", "killed"),
        pytest.param(
            exit_with_3,
            ProcessExitedException,
            "rank 1 exited with status 3",
            "sys.exit(3)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_when_a_rank_dies_all_end_with_the_cause_and_training_resumes(
    disaster, error, launcher_says, ranks_say, undisturbed, tmp_path
):
    ranks = start_ranks(3, train_with_checkpoints, tmp_path, disaster)
    with pytest.raises(error, match=launcher_says):
        ranks.join(timeout=300)
    assert not any(Path(f"/proc/{pid}").exists() for pid in ranks.pids())
    for index in (0, 2):
        said = (tmp_path / f"error-{index}").read_text()
        assert "rank 1 " in said and ranks_say in said

    run_ranks(3, train_with_checkpoints, tmp_path, None)
    assert_close(torch.load(tmp_path / "weights-0"), undisturbed, rtol=0, atol=0)


def issue_one_too_many(index, is_connected):
    if is_connected:
        distributed.barrier()
    if index == 0:
        distributed.all_reduce(torch.ones(1, device="xla"))


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_collective_that_a_finished_rank_never_issued_fails(is_connected):
    with pytest.raises(ProcessRaisedException, match="rank 1 has finished, and never issued"):
        run_ranks(2, issue_one_too_many, is_connected)


def wait_for_a_sleeper(index):
    distributed.barrier()
    if index == 1:
        time.sleep(300)
    distributed.barrier(Group(timeout=timedelta(seconds=0.2)))


@pytest.mark.slow
def test_a_rank_that_hangs_times_the_others_out_and_is_ended():
    with pytest.raises(
        ProcessRaisedException, match=r"rank 0 timed out after waiting 0\.2 seconds"
    ):
        run_ranks(2, wait_for_a_sleeper)
