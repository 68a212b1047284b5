"""Collectives give what one process computes from all ranks' operands, as nodes of one graph."""

import functools
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import quickmatch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
from quickmatch import distributed
from quickmatch.distributed import Group, buckets
from ranks import on_ranks
from support import count, graphs_run
from torch_xla.core import functions

REDUCTIONS = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def operands(*shape, dtype=torch.float32, seed=0):
    """One for each rank, of small whole numbers, which every type adds and multiplies exactly."""
    generator = torch.Generator().manual_seed(seed)
    low, high = (0, 2) if dtype == torch.bool else (0, 4)
    values = torch.randint(low, high, (distributed.world_size(), *shape), generator=generator)
    return list((values * (1 + 2j) if dtype.is_complex else values).to(dtype))


def own(tensors):
    return tensors[distributed.rank()].to("xla")


def forms(size):
    """Each collective, beside what it gives rank r as a function of all ranks' operands."""
    ring = [(source, source + 1) for source in range(size - 1)]
    return [
        (distributed.all_reduce, lambda xs, r: sum(xs)),
        (lambda x: distributed.all_reduce(x, "mul"), lambda xs, r: torch.stack(xs).prod(0)),
        (lambda x: distributed.all_reduce(x, "max"), lambda xs, r: torch.stack(xs).amax(0)),
        (distributed.all_gather, lambda xs, r: torch.cat(xs)),
        (lambda x: distributed.all_gather(x.T, -1), lambda xs, r: torch.cat(xs).T),
        (lambda x: distributed.reduce_scatter(x, dim=1), lambda xs, r: sum(xs).chunk(size, 1)[r]),
        (
            lambda x: distributed.reduce_scatter(x, "min"),
            lambda xs, r: torch.stack(xs).amin(0).chunk(size)[r],
        ),
        (
            lambda x: distributed.all_to_all(x, 1, 0),
            lambda xs, r: torch.cat([x.chunk(size, 1)[r] for x in xs]),
        ),
        (lambda x: distributed.permute(x, ring), lambda xs, r: xs[r - 1] * (r > 0)),
        (lambda x: distributed.broadcast(x, size - 1), lambda xs, r: xs[-1]),
    ]


@pytest.mark.parametrize("size", [1, 3, pytest.param(4, marks=pytest.mark.slow)])
@on_ranks()
def test_values_and_gradients_are_those_of_one_process(size):
    rank, results, expected = distributed.rank(), [], []
    before = graphs_run()
    for collective, formula in forms(size):
        xs = [x.requires_grad_() for x in operands(2 * size, 3 * size)]
        ys = [formula(xs, r) for r in range(size)]
        seeds = operands(*ys[0].shape, seed=1)
        gradients = torch.autograd.grad(ys, xs, seeds, materialize_grads=True)
        x = own(xs).detach().requires_grad_()
        y = collective(x)
        results += [y, collective(x.detach()), *torch.autograd.grad(y, x, own(seeds))]
        expected += [ys[rank], ys[rank], gradients[rank]]
    assert graphs_run() == before
    assert_close(results, expected, check_device=False)
    assert graphs_run() == before + 1


@on_ranks(3)
def test_every_type_and_shape_and_bad_arguments():
    rank, checks = distributed.rank(), []
    for dtype, ops in [
        (torch.float64, ["sum", "min"]),
        (torch.bfloat16, ["sum", "max"]),
        (torch.float16, ["mul"]),
        (torch.complex64, ["sum"]),
        (torch.int64, REDUCTIONS),
        (torch.int16, ["sum"]),
        (torch.uint8, ["or"]),
        (torch.bool, REDUCTIONS),
    ]:
        xs = operands(6, dtype=dtype)
        checks.append((distributed.all_gather(own(xs)), torch.cat(xs)))
        for op in ops:
            total = functools.reduce(REDUCTIONS[op], xs)
            checks.append((distributed.all_reduce(own(xs), op), total))
            checks.append((distributed.reduce_scatter(own(xs), op), total.chunk(3)[rank]))
    numbers, nothing, rows = operands(), operands(0, 3), operands(4, 5)
    checks += [
        (distributed.all_reduce(own(numbers)), sum(numbers)),
        (distributed.all_gather(own(numbers)), torch.stack(numbers)),
        (distributed.all_reduce(own(nothing)), nothing[0]),
        (distributed.all_gather(own(nothing), 1), torch.empty(0, 9)),
        (distributed.reduce_scatter(own(nothing), dim=1), torch.empty(0, 1)),
        (distributed.all_reduce(own(rows)[1:, ::2]), sum(rows)[1:, ::2]),
        (distributed.all_reduce(own(numbers).expand(2)), sum(numbers).expand(2)),
    ]
    assert_close(*zip(*checks, strict=True), check_device=False)
    assert_close(distributed.all_reduce(rows[rank]), sum(rows))  # a CPU tensor stays one

    x = own(rows)
    for call, error, words in [
        (lambda: distributed.all_reduce(x, "mean"), ValueError, "one of sum, mul"),
        (lambda: distributed.all_reduce(x, "and"), TypeError, "not defined for torch.float32"),
        (lambda: distributed.reduce_scatter(x), ValueError, "does not divide among 3"),
        (lambda: distributed.all_gather(x, 2), IndexError, "no dimension 2"),
        (lambda: distributed.broadcast(x, 3), ValueError, "rank 3 is not in the group"),
        (lambda: distributed.permute(x, [(0, 1), (2, 1)]), ValueError, "receive once"),
        (lambda: Group([0, 1, 2, 3]), ValueError, "distinct ranks below 3"),
        (lambda: xm.all_reduce("sum", x, groups=[[0, 1], [1, 2]]), ValueError, "overlap"),
        (lambda: xm.all_to_all(x, 0, 0, 2), ValueError, "split_count is 2"),
        (lambda: xm.rendezvous("tag", 5), TypeError, "must be bytes"),
        (
            lambda: distributed.all_reduce(quickmatch.placeholder((2,), torch.float32)),
            RuntimeError,
            "placeholder",
        ),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert_close(distributed.all_reduce(x).cpu(), sum(rows))


@pytest.mark.parametrize("size", [1, 4])
@on_ranks()
def test_the_functions_of_torch_xla(size, tmp_path):
    rank, xs = xm.get_ordinal(), operands(size, 2)
    x = own(xs)
    assert (xm.xrt_world_size(), xm.get_local_ordinal()) == (size, rank)
    assert xm.is_master_ordinal() == xm.is_master_ordinal(local=False) == (rank == 0)
    groups = [[2, 0], [1, 3]] if size == 4 else None
    members = next(each for each in groups or [[0]] if rank in each)
    mixed = [x.clone(), x.long(), x[0] + 1]
    assert xm.all_reduce(xm.REDUCE_SUM, mixed, scale=2) is mixed
    output, shared = torch.empty(size * size, 2, device="xla"), [x.clone(), x.T.long()]
    xm.all_gather(x, output=output, pin_layout=False)
    xm.collective_broadcast(shared, members[0], groups)
    ring = [[r, (r + 1) % size] for r in range(size)]
    checks = [
        (mixed, [2 * sum(xs), 2 * sum(xs).long(), 2 * (sum(xs)[0] + size)]),
        (shared, [xs[members[0]], xs[members[0]].T.long()]),
        (output, torch.cat(xs)),
        (xm.all_reduce("sum", x, 0.5, groups), sum(xs[r] for r in members) / 2),
        (xm.all_gather(x, 1, groups), torch.cat([xs[r] for r in members], 1)),
        (xm.reduce_scatter("sum", x, 0.25, 0, size), sum(xs)[rank : rank + 1] / 4),
        (xm.all_to_all(x, 0, 1, size), torch.cat([each[rank] for each in xs])[None]),
        (xm.collective_permute(x, ring), xs[rank - 1]),
        (x, xs[rank]),
    ]
    assert_close(*zip(*checks, strict=True), check_device=False)

    assert xm.rendezvous("tag", b"x" * rank) == [b"x" * r for r in range(size)]
    assert xm.rendezvous("tag", bytes([rank]), members) == [bytes([r]) for r in members]
    assert xm.mesh_reduce("tag", rank + 1, sum) == size * (size + 1) // 2
    assert_close(xm.mesh_reduce("tag", x, torch.cat), torch.cat(xs))

    layer = nn.Linear(2, 2).to("xla")
    nn.init.constant_(layer.weight, rank + 1)
    xm.broadcast_master_param(layer)
    xm.save({"weight": layer.weight, "rank": rank}, tmp_path / "saved")
    xm.rendezvous("saved")
    assert_close(torch.load(tmp_path / "saved"), {"weight": torch.ones(2, 2), "rank": 0})

    # PyTorch/XLA's gradients are those of one loss that all ranks compute.
    leaf = (x + rank * 4).requires_grad_()
    seed = torch.arange(size * size * 2.0).view(-1, 2)
    for y, upstream, gradient in [
        (functions.all_reduce("sum", leaf, 0.5), seed[:size], seed[:size] / 2),
        (functions.all_reduce("max", leaf), seed[:size], seed[:size] * (rank == size - 1)),
        (functions.all_gather(leaf), seed, seed.chunk(size)[rank]),
    ]:
        assert_close(torch.autograd.grad(y, leaf, upstream.to("xla"))[0].cpu(), gradient)
    assert_close(y.cpu(), torch.cat([each + r * 4 for r, each in enumerate(xs)]))

    def alone():
        (tmp_path / "busy").mkdir()  # raises if another rank is here
        time.sleep(0.05)
        (tmp_path / "busy").rmdir()
        return rank

    assert xmp.MpSerialExecutor().run(alone) == rank


@on_ranks(3)
def test_ranks_stay_in_step_wherever_they_flush_and_whatever_they_drop():
    rank, xs = distributed.rank(), operands(4)
    x, pair = own(xs), Group([0, 2]) if rank != 1 else None
    for step in range(6):
        distributed.all_gather(x)  # dropped everywhere
        dropped_on_some = distributed.all_reduce(x, "max")
        if step % 3 == rank:
            quickmatch.sync()
        del dropped_on_some
        if pair:
            x = distributed.all_reduce(x, group=pair)
        x = distributed.all_reduce(x) % 7 + rank
        xs = [(2 * (xs[0] + xs[2]) + xs[1]) % 7 + r for r in range(3)]
    if rank == 0:
        x.cpu()  # it would wait here for ever, if the others' barrier did not run what is pending
    distributed.barrier()
    assert_close(x.cpu(), xs[rank])

    dist.init_process_group("gloo")
    total = distributed.all_reduce(x)
    if rank == 0:
        total.cpu()
    dist.barrier()
    with pytest.raises(NotImplementedError, match='Use the backend "xla"'):
        dist.all_reduce(x)

    results = [distributed.all_reduce(x)]
    thread = threading.Thread(target=lambda: results.append(distributed.all_gather(x)))
    thread.start()
    thread.join()
    results.append(distributed.broadcast(x))
    order = [results[(rank + shift) % 3].cpu() for shift in range(3)]
    assert_close(order[-rank:] + order[:-rank], [sum(xs), torch.cat(xs), xs[0]])

    buckets.BUCKET_BYTES = 64
    tensors, before = [own(operands(n)) for n in (4, 4, 8, 1, 40, 2)], count("xla::all_reduce")
    distributed.all_reduce_(tensors)
    assert count("xla::all_reduce") == before + 4
    assert_close(tensors, [sum(operands(len(t))) for t in tensors], check_device=False)


@on_ranks(2)
def test_each_mode_issues_a_collective_once():
    xs = operands(8)
    for mode in ("check", "reference", "strict"):
        before = count("CollectiveBytesSent")
        with quickmatch.mode(mode):
            y = distributed.all_gather(distributed.reduce_scatter(own(xs) * 2) + 1)
        assert_close(y.cpu(), sum(xs) * 2 + 1)
        assert count("CollectiveBytesSent") == before + 2 * 4 * 4


@on_ranks(2)
def test_batch_norm_takes_the_statistics_of_all_ranks():
    torch.manual_seed(0)
    batch, seed = (torch.randn(7, 3, 4) + 100).requires_grad_(), torch.randn(7, 3, 4)
    reference, layer = nn.BatchNorm1d(3), functions.SyncBatchNorm(3).to("xla")
    expected = reference(batch)
    expected.backward(seed)
    rows = [slice(0, 2), slice(2, 7)][distributed.rank()]
    x = batch.detach()[rows].to("xla").requires_grad_()
    y = layer(x)
    y.backward(seed[rows].to("xla"))
    assert_close(
        [y, x.grad, distributed.all_reduce(layer.weight.grad), layer.running_var, layer.eval()(x)],
        [
            expected[rows],
            batch.grad[rows],
            reference.weight.grad,
            reference.running_var,
            reference.eval()(batch)[rows],
        ],
        check_device=False,
        rtol=1e-4,
        atol=1e-4,
    )
