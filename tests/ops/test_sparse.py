"""Sparse tensors: embeddings with sparse gradients, and the products of graph networks."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import quickmatch

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def adjacency(layout, rows=30, columns=20):
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(rows, columns, generator=generator)
    return (dense * (dense > 1)).to_sparse(layout=layout)


def same_on_both(program):
    results = []
    for device in ("cpu", "xla"):
        torch.manual_seed(0)
        results.append(program(device))
    for expected, actual in zip(*results, strict=True):
        assert actual.device.type == "xla"
        assert actual.layout == expected.layout
        torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.SparseAdam,
        torch.optim.Adagrad,
        torch.optim.SGD,
        lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9),
    ],
)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Embedding(50, 8, sparse=True),
        lambda: nn.Embedding(50, 8, sparse=True, padding_idx=3),
        lambda: nn.EmbeddingBag(50, 8, sparse=True),
    ],
)
def test_sparse_embeddings_train_as_in_eager(layer, optimizer):
    def program(device):
        model = layer().to(device)
        steps = optimizer(model.parameters(), lr=0.1)
        for _ in range(4):
            steps.zero_grad()
            for _ in range(2):
                model(torch.randint(12, (6, 5)).to(device)).sin().sum().backward()
            steps.step()
        return model.weight.detach(), model.weight.grad

    same_on_both(program)


def test_a_step_of_sgd_on_a_sparse_embedding_is_one_compiled_graph():
    model = nn.Embedding(50, 8, sparse=True).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    expected = model.weight.detach().cpu()
    expected[[1, 7]] -= torch.tensor([[1.0], [0.5]])
    with quickmatch.explain() as report:
        model(torch.tensor([1, 7, 1]).to("xla")).sum().backward()
        optimizer.step()
    assert [cut.cause for cut in report.cuts] == ["a sync"]
    assert report.library_calls == []
    torch.testing.assert_close(model.weight.detach().cpu(), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "product",
    [
        torch.mm,
        torch.sparse.mm,
        torch.matmul,
        lambda a, x: torch.addmm(x[:1].expand(30, -1), a, x, beta=0.5, alpha=2),
        lambda a, x: x.t() @ a.t(),
    ],
)
def test_products_and_their_gradients_break_no_graph(product, layout):
    def program(device):
        a, x = adjacency(layout).to(device), torch.randn(20, 9).to(device).requires_grad_()
        with quickmatch.explain() as report:
            y = product(a, x.tanh())
            (grad,) = torch.autograd.grad(y.square().sum(), x)
        assert [cut.cause for cut in report.cuts] == ["a sync"] * (device == "xla")
        return y.detach(), grad

    same_on_both(program)


def test_edge_weights_get_their_gradient():
    def program(device):
        pattern = adjacency(torch.sparse_coo)
        weights = pattern.values().to(device).requires_grad_()
        a = torch.sparse_coo_tensor(pattern.indices().to(device), weights, pattern.shape)
        y = torch.sparse.mm(torch.sparse.softmax(a, 1), torch.randn(20, 4).to(device))
        return torch.autograd.grad(y.square().sum(), weights)

    same_on_both(program)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conversions_copies_and_arithmetic(layout):
    def program(device):
        a = adjacency(layout).to(device)
        file = io.BytesIO()
        torch.save(a, file)
        file.seek(0)
        module = nn.Module()
        module.register_buffer("edges", adjacency(layout))
        assert str(a).count("\n") > 1
        return (
            a.to_dense().to_sparse(layout=layout),
            a.to_sparse(),
            a.double(),
            a.detach().t(),
            a.clone().mul_(2),
            a.sin(),
            a.sum(),
            torch.mv(a.to_sparse_csr(), torch.ones(20, device=device)),
            torch.zeros_like(a),
            torch.load(file),
            module.to(device).edges,
            copy.deepcopy(a.to_sparse()),
        )

    same_on_both(program)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_shares_its_values(layout):
    def program(device):
        values = torch.tensor([1.0, 2.0, 3.0], device=device)
        columns = torch.tensor([0, 2, 1], device=device)
        if layout == torch.sparse_coo:
            places = torch.stack([torch.tensor([0, 0, 1], device=device), columns])
            a = torch.sparse_coo_tensor(places, values, is_coalesced=True)
        else:
            a = torch.sparse_csr_tensor(torch.tensor([0, 2, 3], device=device), columns, values)
        values.add_(1)
        view = a.values()
        a.sqrt_()
        return a, view, values

    same_on_both(program)


def test_bad_arguments_raise_as_in_eager():
    a = adjacency(torch.sparse_coo)
    with pytest.raises(RuntimeError, match="same device"):
        a @ torch.ones(20, 2, device="xla")
    with pytest.raises(RuntimeError, match="same device"):
        a.to("xla") @ torch.ones(20, 2)
    with pytest.raises(RuntimeError, match="Expected dim 0 size 20, got 21"):
        a.to("xla") @ torch.ones(21, 2, device="xla")
    with pytest.raises(RuntimeError, match="size is inconsistent with indices"):
        torch.sparse_coo_tensor([[5]], [1.0], (2,), device="xla", check_invariants=True)
    with pytest.raises(RuntimeError, match="col_indices < ncols"):
        torch.sparse_csr_tensor([0, 1], [5], [1.0], (1, 2), device="xla", check_invariants=True)


@pytest.mark.parametrize("reduction", ["sum", "mean", "amax"])
def test_a_kernel_that_asks_whether_gradients_are_wanted(reduction):
    def program(device):
        a = adjacency(torch.sparse_csr).to(device).requires_grad_()
        x = torch.randn(20, 4).to(device).requires_grad_()
        return torch.autograd.grad(torch.sparse.mm(a, x, reduction).sum(), (a, x))

    same_on_both(program)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_operator_that_takes_sparse_tensors(layout):
    from torch.testing._internal.common_methods_invocations import op_db

    def run(op, sample, device):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.to(device), (sample.args, sample.kwargs)
        )
        results = op(sample.input.to_sparse(layout=layout).to(device), *args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: x.cpu().to_dense(), results)

    checked = 0
    for op in op_db:
        is_random = op.name.startswith(("empty", "randn"))
        if is_random or not op.supports_sparse_layout(layout):
            continue
        for sample in op.sample_inputs("cpu", torch.float32):
            try:
                expected = run(op, sample, "cpu")
            except (RuntimeError, ValueError, IndexError, AssertionError):
                continue
            torch.testing.assert_close(run(op, sample, "xla"), expected, equal_nan=True)
            checked += 1
    assert checked > 30
