"""Matmuls, convolutions and attention at sizes that need tiles, packing, carries and threads."""

import random

import pytest
import torch
import torch.nn.functional as F

import quickmatch
from support import assert_as_eager

DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
SEEDS = [
    *range(12),
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120)),
]


@pytest.fixture(autouse=True)
def compiled_on_three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    with quickmatch.mode("strict"):
        yield
    torch.set_num_threads(before)


def outputs_and_gradients(function, inputs, trains):
    inputs = [x.detach().requires_grad_(trains) for x in inputs]
    result = function(*inputs)
    if not trains:
        return [result.cpu()]
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    gradients = torch.autograd.grad(result, inputs, weights.to(result))
    return [x.cpu() for x in (result.detach(), *gradients)]


def assert_accurate(function, inputs, trains=True):
    """Within a few roundings, at the scale of the largest value, of eager's answer in float64."""
    exact = outputs_and_gradients(function, [x.double() for x in inputs], trains)
    actual = outputs_and_gradients(function, [x.to("xla") for x in inputs], trains)
    dtype = inputs[0].dtype
    roundings = 2 if dtype.itemsize == 2 else 32
    for got, wanted in zip(actual, exact, strict=True):
        assert got.dtype == dtype
        bound = roundings * torch.finfo(dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=bound)


@pytest.mark.parametrize("seed", SEEDS)
def test_matrix_products(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [draw.choice([1, 3, 17, 70]), draw.randint(1, 700), draw.choice([65, 1100, 4500])]
    m, n, k = draw.sample(sizes, 3)
    batch = draw.choice([(), (), (3,)])

    def matrix(rows, columns):
        x = torch.randn(*batch, rows, columns).to(DTYPES[seed % 5])
        return x.mT.contiguous().mT if draw.random() < 0.5 else x

    assert_accurate(torch.matmul, [matrix(m, k), matrix(k, n)])


@pytest.mark.parametrize("shape", [(3000, 600), (30000, 300), (1000003, 7), (5000001, 1)])
def test_long_sums_lose_only_a_few_roundings(shape):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    total = x.to("xla").sum(0).cpu().double()
    torch.testing.assert_close(total, x.double().sum(0), rtol=8e-7, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    groups, inputs, outputs = draw.choice(
        [(1, 3, 20), (1, 50, 72), (1, 300, 40), (2, 24, 17), (36, 1, 1), (20, 1, 2)]
    )
    kernel, stride, dilation = draw.choice([1, 3, 3, 5]), draw.randint(1, 2), draw.choice([1, 1, 2])
    x = torch.randn(draw.randint(1, 5), groups * inputs, draw.randint(9, 40), draw.randint(9, 20))
    x = x.to(memory_format=draw.choice([torch.contiguous_format, torch.channels_last]))
    weight = torch.randn(groups * outputs, inputs, kernel, kernel)
    options = (stride, draw.randint(0, kernel // 2), dilation, groups)
    tensors = [t.to(DTYPES[seed % 5]) for t in (x, weight, torch.randn(groups * outputs))]
    assert_accurate(lambda *operands: F.conv2d(*operands, *options), tensors)


@pytest.mark.parametrize(
    ("channels", "width", "kernel", "stride", "dilation"),
    [
        (72, 14, 3, 1, 1),
        (120, 28, 5, 1, 1),
        (16, 24, 3, 2, 1),
        (200, 10, 7, 1, 1),
        (40, 16, 5, 2, 2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_depthwise_windows_that_share_inputs(channels, width, kernel, stride, dilation, dtype):
    tensors = [torch.randn(3, channels, 9, width), torch.randn(channels, 1, kernel, kernel)]
    options = (None, stride, kernel // 2 * dilation, dilation, channels)
    assert_accurate(lambda x, w: F.conv2d(x, w, *options), [each.to(dtype) for each in tensors])


def test_rounding_to_bfloat16_keeps_denormals_and_breaks_ties_to_even():
    bits = torch.arange(1 << 16, dtype=torch.int32)[:, None] << 16
    x = (bits | torch.tensor([0, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)).view(torch.float32)
    torch.testing.assert_close(
        x.to("xla").bfloat16().cpu(), x.bfloat16(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("size", [(1, 14, 14), (3, 7, 9), (1, 2, 63)])
@pytest.mark.parametrize("padding", [1, 2])
def test_convolutions_that_winograd_takes(size, padding):
    batch, height, width = size
    tensors = [torch.randn(batch, 56, height, width), torch.randn(50, 56, 3, 3)]
    assert_accurate(lambda x, w: F.conv2d(x, w, padding=padding).relu(), tensors, trains=False)


@pytest.mark.parametrize(
    "size, padding",
    [((2, 13, 12), 1), ((9, 7, 9), 0), ((1, 2, 130), 2), ((2, 10, 11), (3, 1)), ((5, 91, 96), 1)],
)
def test_winograd_with_gradients_and_changing_weights(size, padding):
    batch, height, width = size
    tensors = [torch.randn(batch, 56, height, width), torch.randn(50, 56, 3, 3)]
    assert_accurate(lambda x, w: F.conv2d(x, w * 2, padding=padding), tensors)


def test_a_transposed_convolution_that_winograd_takes():
    tensors = [torch.randn(2, 50, 12, 11), torch.randn(50, 56, 3, 3)]
    assert_accurate(lambda x, w: F.conv_transpose2d(x, w, padding=1), tensors)


def test_winograd_keeps_a_nan_to_the_outputs_that_see_it():
    x, weight = torch.randn(1, 48, 12, 12), torch.randn(48, 48, 3, 3)
    x[0, 5, 4, 7] = torch.nan
    found = F.conv2d(x.to("xla"), weight.to("xla"), padding=1).isnan().cpu()
    assert torch.equal(found, F.conv2d(x, weight, padding=1).isnan())


@pytest.mark.parametrize("seed", SEEDS)
def test_windows_that_slide_over_overlapping_tiles(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    channels, kernel = draw.choice([20, 24, 40]), draw.choice([2, 3, 5])
    stride, padding = draw.randint(1, 3), draw.randint(0, kernel + 1)
    batch = draw.choice([1, 3])
    x = torch.randn(batch, 6, draw.randint(800, 900) // batch, draw.randint(50, 70))
    weights = [torch.randn(channels, 6, 1, 1), torch.randn(channels, 1, kernel, kernel)]

    def block(x, expand, depthwise):
        return F.conv2d(F.conv2d(x, expand).relu(), depthwise, None, stride, padding, 1, channels)

    assert_accurate(block, [x, *weights], trains=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, key_heads, group = draw.randint(1, 2), draw.randint(1, 3), draw.randint(1, 2)
    queries, keys = draw.choice([1, 50, 150, 700]), draw.choice([33, 150, 900])
    depth, kind = draw.choice([8, 40]), draw.choice(["causal", "masked", "plain"])
    mask = torch.rand(batch, 1, queries, keys) < 0.7 if kind == "masked" else None
    shapes = [(queries, key_heads * group), (keys, key_heads), (keys, key_heads)]
    tensors = [torch.randn(batch, *s, depth).transpose(1, 2).to(DTYPES[seed % 5]) for s in shapes]

    def attend(q, k, v):
        visible = None if mask is None else mask.to(q.device)
        return F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=kind == "causal", enable_gqa=True
        )

    assert_accurate(attend, tensors)


@pytest.mark.parametrize(
    "layer, shape",
    [
        (lambda: torch.nn.Linear(96, 80), (20, 96)),
        (lambda: torch.nn.Conv2d(48, 48, 3), (48, 12, 12)),
    ],
)
def test_prepacked_weights_follow_every_kind_of_write(layer, shape):
    host, device, x = layer(), layer().to("xla"), torch.randn(shape)
    writes = [
        lambda m: m.load_state_dict(host.state_dict()),
        lambda m: m.weight.data.mul_(0.5),
        lambda m: m.weight[3].zero_(),
        lambda m: setattr(m.weight, "data", m.weight.flip(0)),
    ]
    with torch.no_grad():
        for write in writes:
            write(host)
            write(device)
            for _ in range(2):
                torch.testing.assert_close(device(x.to("xla")).cpu(), host(x))


@pytest.mark.parametrize(
    "size, kernel, stride, dilation", [((1, 1), 3, 1, 1), ((2, 9), 7, 1, 1), ((5, 1), 3, 2, 6)]
)
def test_taps_that_meet_only_padding(size, kernel, stride, dilation):
    tensors = [torch.randn(3, 5, *size), torch.randn(4, 5, kernel, kernel)]
    options = (None, stride, dilation * (kernel // 2), dilation)
    assert_accurate(lambda x, w: F.conv2d(x, w, *options), tensors)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_of_large_images_with_narrow_groups(layout, affine):
    x = (torch.randn(2, 12, 30, 21) + 3).to(memory_format=layout)
    parameters = [torch.randn(12), torch.randn(12)] if affine else []
    assert_accurate(lambda x, *rest: F.group_norm(x, 4, *rest), [x, *parameters])


@pytest.fixture(params=[2, 12])
def some_threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    quickmatch.sync()
    torch.set_num_threads(before)


@pytest.mark.usefixtures("some_threads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(9, 8192, 24), (40, 10_002, 33), (130, 300, 210), (50, 64, 700), (500, 96, 40)],
)
def test_products_that_threads_share_by_rows_columns_or_terms(rows, depth, columns, dtype):
    def program(device):
        a, b = (torch.randint(-2, 3, (n, depth)).to(device, dtype) for n in (rows, columns))
        return a @ b.t(), a.t().contiguous().t() @ (b + 1).t().contiguous()

    assert_as_eager(program, atol=0, rtol=0)


@pytest.mark.usefixtures("some_threads")
@pytest.mark.parametrize(("batch", "kernel"), [(1, 1), (7, 5), (20, 3)])
def test_convolutions_that_threads_share(batch, kernel):
    def program(device):
        x = torch.randint(-2, 3, (batch, 8, 70, 66)).float().to(device).requires_grad_()
        weight = torch.randint(-2, 3, (24, 8, kernel, kernel)).float().to(device).requires_grad_()
        y = torch.conv2d(x, weight, padding=kernel // 2)
        return y, torch.autograd.grad(y, (x, weight), y.detach().sign())

    assert_as_eager(program, atol=0, rtol=0)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (1, 5)])
def test_a_transposed_convolution_that_spreads_one_position(size, stride, padding):
    inputs = [torch.randn(5, 24, *size), torch.randn(24, 20, 4, 4)]
    assert_accurate(lambda x, w: F.conv_transpose2d(x, w, None, stride, padding, groups=2), inputs)


@pytest.mark.parametrize("keys", [40, 300])
def test_queries_that_share_a_head_of_keys_and_have_threads_of_their_own(keys):
    torch.set_num_threads(16)  # the file's fixture restores it
    inputs = [torch.randn(1, 16, 1, 64), torch.randn(1, 2, keys, 64), torch.randn(1, 2, keys, 64)]
    assert_accurate(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), inputs, False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 3, 64), (1, 263, 80), (2, 70, 16)])
def test_such_queries_in_half_precision(dtype, queries, keys, depth):
    torch.set_num_threads(16)
    inputs = [torch.randn(1, 16, queries, depth), *torch.randn(2, 1, 2, keys, depth)]
    inputs = [each.to(dtype) for each in inputs]
    assert_accurate(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), inputs, False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "outputs", "dilation"), [(3, 3, 1), (2, 4, 2)])
def test_a_depthwise_filter_on_few_channels(channels, outputs, dilation, layout):
    x = torch.randn(2, channels, 21, 75).contiguous(memory_format=layout)
    inputs = [x, torch.randn(outputs, 1, 5, 7)]
    assert_accurate(lambda x, w: F.conv2d(x, w, None, (2, 1), (2, 3), dilation, channels), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
@pytest.mark.parametrize("shape", [(64,), (3, 1, 32), (2, 5, 7, 96)])
def test_swapped_halves_are_read_without_being_stored(dtype, shape):
    def program(device):
        x, cos, sin = (10 * torch.randn(3, *shape)).to(dtype).to(device)
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    assert_as_eager(program, rtol=0, atol=0)
