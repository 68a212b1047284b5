"""Views, in-place writes and storages behave as they do on the CPU."""

import itertools

import pytest
import torch

import quickmatch
from support import assert_as_eager


def grid(device, *shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(device, dtype)


def write_through_a_view_made_before_a_sync(device):
    base = torch.ones(3, 4, device=device)
    column = base.t()[2]
    quickmatch.sync()
    column.mul_(7)
    return base, column


def assigning_data_leaves_old_views_alone(device):
    base = grid(device, 6)
    old = base[1::2]
    base.data.mul_(3)
    base.data = base - 1
    old.add_(1)
    return base, old


def a_read_keeps_the_value_from_before_a_write(device):
    x = grid(device, 5)
    before = x * 2
    x.zero_()
    return x.cpu(), before


def an_input_is_consumed_only_when_nobody_holds_it(device):
    results = []
    for keep in (False, True, False, True):
        x = grid(device, 64)
        y = x + 1
        results += [y, x] if keep else [y]
        del x
        quickmatch.sync()
    return results


def host_memory_is_copied_at_the_call(device):
    host, scale = torch.arange(4.0), torch.tensor(3.0)
    result = host.to(device, copy=True) * scale
    host.fill_(-1)
    scale.fill_(-1)
    return result


def a_host_copy_does_not_follow_the_device(device):
    x = grid(device, 50_000)
    first = x.to("cpu", copy=True)
    first[0] = -1
    x.add_(1)
    return first, x.to("cpu", copy=True)


def slices_clamp_and_may_be_empty(device):
    x = grid(device, 7, 2)
    parts = [x[-100:], x[:0, ...], x[5:100], x[7:], x[:, [1, 0]]]
    x[:3, ...] = -2
    return [part + 1 for part in parts]


def transposed_operands_update_in_place(device):
    a, b = grid(device, 3, 4).t(), (grid(device, 4, 3) + 1)
    return a.addcmul_(b, b.flip(0), value=0.25), a.stride()


def dtype_views_share_their_bytes(device):
    x = grid(device, 4, 4)
    x.view(torch.int32)[1] += 1 << 23
    x.view(torch.uint8)[2, 3:12:4] = 65
    x[3].view(torch.int64).zero_()
    return x, x.view(torch.int16)[:, 1::2] + 0, x.view(torch.float64).clone()


def complex_views_share_their_parts(device):
    results = []
    for dtype in (torch.complex64, torch.complex128):
        z = torch.complex(grid(device, 2, 3), grid(device, 2, 3) + 1).to(dtype)
        z.real.mul_(2)
        z[:, 1] *= 1j
        z.conj()[0].copy_(z[1])
        results += [z, z.conj(), z.conj().imag + 1, z.mH.contiguous()]
    return results


def diagonals_and_sliding_windows(device):
    x = grid(device, 4, 4)
    x.diagonal(1).neg_()
    return x, x.unfold(1, 3, 1).sum(-1), x.as_strided((3, 3), (2, 1), 1) * 2


def filling_an_expanded_tensor(device):
    x = grid(device, 1, 4)
    x.expand(3, 4)[:, 2:].fill_(9)
    return x


def resizing_keeps_contents_and_aliases(device):
    x = grid(device, 4) + 1
    head = x[:2]
    x.resize_(2, 4)[1].fill_(8)
    head.neg_()
    return x, x.resize_(3).clone()


def set_shares_a_storage(device):
    source, target = grid(device, 8), torch.empty(0, device=device)
    target.set_(source.untyped_storage(), 1, (2, 3), (3, 1)).add_(10)
    other = torch.empty(0, device=device).set_(source)
    return source, other.is_set_to(source), target.is_set_to(source), other.set_().shape


def storage_slices_share_their_bytes(device):
    x = grid(device, 8) * 1
    part = torch.empty(0, device=device).set_(x.untyped_storage()[8:24])
    part.add_(100)
    return x, part, x.untyped_storage()[3]


def swapping_bytes(device):
    x = grid(device, 4, dtype=torch.int32)
    x.untyped_storage().byteswap(torch.int32)
    return x


def out_tensors_are_resized_or_written_where_they_lie(device):
    x = grid(device, 3, 2)
    grown, both = torch.empty(0, device=device), torch.zeros(2, 3, 2, device=device)
    torch.mul(x.t(), 2, out=grown)
    for _ in range(2):
        torch.frexp(x, out=(both[1], torch.empty(0, dtype=torch.int32, device=device)))
        torch.aminmax(x, dim=1, out=(both[0, :, 0], both[0, :, 1]))
    return grown, grown.stride(), both


def copies_keep_their_strides(device):
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).to(device)
    copies = [x, x.permute(3, 0, 2, 1).double(), x[:, ::2].to("cpu", copy=True), x.relu(), x + x]
    copies.append(x.mT[:, :, ::2].clone())
    return copies, [copy.stride() for copy in copies]


def a_lazy_clone_is_a_copy(device):
    x = grid(device, 3)
    clone = x._lazy_clone()
    x.add_(1)
    return x, clone


@pytest.mark.parametrize(
    "program",
    [
        write_through_a_view_made_before_a_sync,
        assigning_data_leaves_old_views_alone,
        a_read_keeps_the_value_from_before_a_write,
        an_input_is_consumed_only_when_nobody_holds_it,
        host_memory_is_copied_at_the_call,
        a_host_copy_does_not_follow_the_device,
        slices_clamp_and_may_be_empty,
        transposed_operands_update_in_place,
        dtype_views_share_their_bytes,
        complex_views_share_their_parts,
        diagonals_and_sliding_windows,
        filling_an_expanded_tensor,
        resizing_keeps_contents_and_aliases,
        set_shares_a_storage,
        storage_slices_share_their_bytes,
        swapping_bytes,
        out_tensors_are_resized_or_written_where_they_lie,
        copies_keep_their_strides,
        a_lazy_clone_is_a_copy,
    ],
)
@pytest.mark.parametrize("mode", ["compile", "reference"])
def test_as_eager(program, mode):
    with quickmatch.mode(mode):
        assert_as_eager(program)


@pytest.mark.parametrize(
    "change",
    [
        lambda base, view: base.t_(),
        lambda base, view: base.unsqueeze_(0),
        lambda base, view: view.t_(),
        lambda base, view: view.as_strided_((2, 2), (1, 4)),
        lambda base, view: (base.transpose_(0, 1), view.squeeze_()),
    ],
)
@pytest.mark.parametrize(
    "look", [lambda b: b[0:1], lambda b: b.t()[1:, :2], lambda b: b.view(2, 8)[:, ::3]]
)
def test_gradients_survive_changes_of_metadata_in_place(change, look):
    def program(device):
        leaf = grid(device, 4, 4).requires_grad_()
        base = leaf * 1
        view = look(base)
        change(base, view)
        view.mul_(3)
        base.add_(1)
        ((base * grid(device, *base.shape)).sum() + view.square().sum()).backward()
        return leaf.grad

    assert_as_eager(program)


def test_gradients_pass_through_views_that_change_the_type():
    def program(device):
        leaf = grid(device, 3, 4, 2).requires_grad_()
        base = leaf * 1
        z = torch.view_as_complex(base[1:])[:, ::2]
        z.conj().t_().mul_(2 + 1j)
        torch.view_as_real(z)[0].mul_(3)
        (base.square().sum() + z.imag.sum()).backward()
        return leaf.grad

    assert_as_eager(program)


def test_forward_gradients_pass_through_views():
    def program(device):
        def function(x):
            y = x * 1
            row = y[1]
            y.t_()
            row.mul_(row.clone())
            return y

        return torch.func.jvp(function, (grid(device, 3, 3),), (grid(device, 3, 3) + 1,))

    assert_as_eager(program)


def test_storages_have_disjoint_address_ranges():
    tensors = [torch.empty(size, dtype=torch.uint8, device="xla") for size in (1, 64, 1000, 3)]
    ranges = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))
    assert tensors[2][10:].data_ptr() == tensors[2].data_ptr() + 10
