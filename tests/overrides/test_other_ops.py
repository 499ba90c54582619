"""The ops that real programs meet around the products, each against stock torch on the CPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_tiled
from tests.support import opinfo, simulated_mps
from tests.support.tiling import expect_tiling, patched, playing, tiny, unpatched

LIMIT = 200


@pytest.fixture(autouse=True)
def _each_of_them_is_unsafe(mps):
    with playing("2.10"):
        yield


def rows(like, *indices):
    return torch.tensor(indices).to(like.device)


def picks(like, shape, below, *, distinct_along=None):
    generator = torch.Generator().manual_seed(1)
    if distinct_along is None:
        return torch.randint(below, shape, generator=generator).to(like.device)
    full = [below if dim == distinct_along else n for dim, n in enumerate(shape)]
    order = torch.rand(full, generator=generator).argsort(distinct_along)
    return order.narrow(distinct_along, 0, shape[distinct_along]).contiguous().to(like.device)


def batch_norm(**options):
    def call(x, weight, bias):
        mean, variance = (torch.tensor(each).to(x) for each in ([0.5, 0, -1], [1.0, 2, 4]))
        return F.batch_norm(x, mean, variance, weight, bias, **options)

    return call


def resize(**options):
    return lambda x: F.interpolate(x, **options)


# The override that a call needs, the call, and the shapes of its arguments.
CALLS = {
    "cat": ("cat", lambda a, b: torch.cat([a, b], 1), [(3, 7, 20), (3, 2, 20)]),
    "stack": ("cat", lambda a, b: torch.stack([a, b], -1), [(15, 20), (15, 20)]),
    "contiguous": ("clone", lambda x: x.permute(2, 0, 1).contiguous(), [(3, 7, 20)]),
    "reshape": ("clone", lambda x: x.mT.reshape(-1), [(21, 20)]),
    "gather": ("gather", lambda x: x.gather(0, picks(x, (50, 5), 300)), [(300, 6)]),
    "gather last": ("gather", lambda x: x.gather(-1, picks(x, (2, 130), 300)), [(2, 300)]),
    "index_select": (
        "index_select",
        lambda x: x.index_select(1, rows(x, 5, 0, 299, 5)),
        [(60, 300)],
    ),
    "many rows": ("index_select", lambda x: x.index_select(0, picks(x, (90,), 4)), [(4, 5)]),
    "embedding": (
        "index_select",
        lambda x: F.embedding(rows(x, [3, 70], [1, 3]), x, padding_idx=1),
        [(80, 60)],
    ),
    "scatter": (
        "scatter",
        lambda x, y: x.detach().scatter(1, picks(x, (2, 9), 300, distinct_along=1), y),
        [(3, 300), (2, 9)],
    ),
    "scatter_add": (
        "scatter_add",
        lambda x, y: x.scatter_add(0, picks(x, (70, 4), 60), y),
        [(60, 4), (70, 4)],
    ),
    "index_add": (
        "index_add",
        lambda x, y: x.index_add(0, picks(x, (70,), 60), y),
        [(60, 4), (70, 4)],
    ),
    "conv1d": ("convolution", lambda *t: F.conv1d(*t, padding=2), [(1, 3, 150), (4, 3, 5), (4,)]),
    "conv2d": (
        "convolution",
        lambda *t: F.conv2d(*t, padding=1),
        [(2, 3, 12, 9), (4, 3, 3, 3), (4,)],
    ),
    "conv3d": ("convolution", F.conv3d, [(1, 2, 4, 14, 4), (3, 2, 2, 3, 2)]),
    "conv_transpose2d": (
        "convolution",
        lambda *t: F.conv_transpose2d(*t, stride=2, padding=1, output_padding=1),
        [(2, 3, 9, 4), (3, 2, 3, 3), (2,)],
    ),
    "group_norm": ("group_norm", lambda x, *t: F.group_norm(x, 2, *t), [(2, 6, 9, 9), (6,), (6,)]),
    "plain group_norm": ("group_norm", lambda x: F.group_norm(x, 3), [(40, 12)]),
    "layer_norm": (
        "layer_norm",
        lambda x, *t: F.layer_norm(x, [12], *t),
        [(4, 9, 12), (12,), (12,)],
    ),
    "wide layer_norm": ("layer_norm", lambda x, w: F.layer_norm(x, [20, 30], w), [(20, 30)] * 2),
    "batch_norm": ("batch_norm", batch_norm(training=True), [(5, 3, 9, 7), (3,), (3,)]),
    "frozen batch_norm": ("batch_norm", batch_norm(training=False), [(90, 3), (3,), (3,)]),
    "amax": ("max", lambda x: x.amax((0, 2)), [(9, 4, 30)]),
    "amin": ("min", lambda x: x.amin(1, keepdim=True), [(3, 300)]),
    "max": ("max", lambda x: x.max(0).values, [(3, 300)]),
    "min": ("min", lambda x: x.min(-1, keepdim=True).values, [(70, 5)]),
    "norm": ("norm", lambda x: x.norm(dim=-1), [(2, 3, 300)]),
    "whole norm": ("norm", lambda x: torch.linalg.vector_norm(x), [(30, 30)]),
    "nearest": ("upsample", resize(scale_factor=2), [(2, 5, 4, 4)]),
    "nearest-exact": ("upsample", resize(scale_factor=2.5, mode="nearest-exact"), [(2, 5, 20)]),
    "bilinear": (
        "upsample_backward",
        resize(size=7, mode="bilinear", align_corners=True),
        [(2, 5, 4, 4)],
    ),
    "bicubic": ("upsample_backward", resize(scale_factor=0.5, mode="bicubic"), [(2, 5, 8, 8)]),
    "trilinear": ("upsample_backward", resize(scale_factor=2, mode="trilinear"), [(2, 5, 2, 2, 3)]),
}
# The name in stats() of the op that the backward needs.
BACKWARD = {
    "gather": "scatter_add",
    "index_select": "index_add",
    "embedding": "embedding_backward",
    "conv2d": "convolution_backward",
    "group_norm": "group_norm_backward",
    "layer_norm": "layer_norm_backward",
    "batch_norm": "batch_norm_backward",
    "max": "scatter",
    "nearest": "upsample_backward",
}


def leaves(shapes, device, dtype=torch.float32):
    """The same values as leaves in float64 on the host, and in `dtype` on the device."""
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    return (
        [each.double().requires_grad_() for each in values],
        [each.to(device).requires_grad_() for each in values],
    )


def assert_matches(call, shapes, device, limit=LIMIT):
    exact, tensors = leaves(shapes, device)
    expected = call(*exact)
    grad = torch.randn(expected.shape)
    with tiny(device, limit):
        result = call(*tensors)
        grads = torch.autograd.grad(result, tensors, grad.to(device), allow_unused=True)
    references = torch.autograd.grad(expected, exact, grad.double(), allow_unused=True)
    assert_close(result.cpu(), expected.float(), rtol=1e-5, atol=1e-5)
    for found, reference in zip(grads, references, strict=True):
        if reference is not None:
            assert_close(found.cpu(), reference.float(), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", CALLS)
def test_call_needs_its_override(name, mps):
    _, call, shapes = CALLS[name]
    with unpatched(), pytest.raises(simulated_mps.Violation):
        assert_matches(call, shapes, mps)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name, mps):
    needs, call, shapes = CALLS[name]
    with expect_tiling(needs), torch_tiled.config(fallback="error"):
        assert_matches(call, shapes, mps)


@pytest.mark.parametrize("name", BACKWARD)
def test_backward_needs_its_override(name, mps):
    (_, call, shapes), op = CALLS[name], BACKWARD[name]
    result = call(*leaves(shapes, mps)[1])
    grad = torch.ones(result.shape).to(mps)
    with simulated_mps.tiny(LIMIT):
        with unpatched(), pytest.raises(simulated_mps.Violation):
            result.backward(grad, retain_graph=True)
        with expect_tiling(op):
            result.backward(grad)


@pytest.mark.parametrize("name", CALLS)
def test_safe_call_is_left_to_torch(name, mps):
    _, call, shapes = CALLS[name]
    _, tensors = leaves(shapes, mps)
    before = dict(torch_tiled.stats())
    result = call(*tensors)
    result.backward(torch.ones_like(result))
    assert dict(torch_tiled.stats()) == before


@pytest.mark.parametrize("name", BACKWARD)
def test_half_types_round_once(name, mps):
    _, call, shapes = CALLS[name]
    exact, tensors = leaves(shapes, mps, torch.bfloat16)
    with torch.inference_mode(), tiny(mps, LIMIT):
        result = call(*tensors)
    assert result.dtype == torch.bfloat16
    assert_close(result.cpu().double(), call(*exact).detach(), rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (lambda a, b: torch.cat([a, b], 1), [(64, 600), (64, 600)]),
        (lambda x: x.index_select(0, picks(x, (900,), 1000)), [(1000, 50)]),
        (lambda x, w: F.conv2d(x, w, padding=1), [(1, 8, 80, 80), (8, 8, 3, 3)]),
        (lambda x, w: F.group_norm(x, 2, w), [(1, 8, 80, 80), (8,)]),
        (resize(scale_factor=2), [(4, 30, 20, 20)]),
    ],
)
def test_scratch_keeps_the_budget(call, shapes, mps):
    budget, (_, tensors) = 100_000, leaves(shapes, mps)
    with tiny(mps, 30_000), torch_tiled.config(memory_budget=budget):
        with simulated_mps.watch() as forward:
            result = call(*tensors)
        grad = torch.ones(result.shape).to(mps)
        with simulated_mps.watch() as backward:
            grads = torch.autograd.grad(result, tensors, grad)
    assert forward.peak_bytes <= result.nbytes + budget
    assert backward.peak_bytes <= sum(each.nbytes for each in grads) + budget


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilation"),
    [
        (1, 1, 0, 1),
        (1, 3, 2, 1),
        (2, 2, 0, 1),
        (3, 2, 1, 1),
        (3, 1, 4, 2),
        (4, 3, 1, 2),
        (2, 2, 3, 3),
    ],
)
def test_convolution_geometry(taps, stride, padding, dilation, transposed, mps):
    output_padding = [max(stride, dilation) - 1 if transposed else 0] * 2
    geometry = [stride] * 2, [padding] * 2, [dilation] * 2, transposed, output_padding, 2

    def call(*tensors):
        return torch.convolution(*tensors, *geometry)

    with expect_tiling("convolution", "convolution_backward"):
        assert_matches(call, [(2, 2, 27, 31), (2, 1, taps, taps), (2,)], mps, limit=800)


def test_a_tap_may_read_only_padding(mps):
    with expect_tiling("convolution"):
        assert_matches(lambda x, w: F.conv1d(x, w, padding=4), [(120, 2, 2), (2, 2, 9)], mps)


# Torch's own samples of these are no images. Each call comes with the op that it needs.
ON_IMAGES = [
    ("convolution", lambda x: F.conv2d(x, x.new_ones(3, 8, 2, 2))),
    ("upsample", resize(scale_factor=2)),
    ("cat", lambda x: torch.cat([x, x], 1)),
    ("roll", lambda x: x.roll((1, 2), (2, 3))),
    ("roll", lambda x: x.roll((1, 6), (2, 3))),
    ("flip", lambda x: x.flip(3)),
    ("pad", lambda x: F.pad(x, (1, 2))),
    ("pad", lambda x: F.pad(x, (1, 2, 0, 1), "reflect")),
    ("pad", lambda x: F.pad(x[..., None].expand(-1, -1, -1, -1, 2) * 1, [1] * 6, "replicate")),
    ("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2)),
    ("group_norm", lambda x: F.group_norm(x, 2)),
    ("batch_norm", lambda x: F.batch_norm(x, None, None, training=True)),
    ("max_unpool2d", lambda x: F.max_unpool2d(*F.max_pool2d(x, 1, return_indices=True), 1)),
    ("mse_loss", lambda x: F.mse_loss(x, 2 * x, reduction="none")),
    ("huber_loss", lambda x: F.huber_loss(x, 2 * x, reduction="none")),
]


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 2, 1, 3)], ids=["channels last", "permuted"])
@pytest.mark.parametrize(("op", "call"), ON_IMAGES)
def test_images_are_laid_out_as_by_the_devices_own_kernel(op, call, order, device):
    x = torch.empty_permuted((2, 8, 4, 6), order).normal_().to(device)
    expected = call(x)
    with patched(device, op), tiny(device, LIMIT), expect_tiling(op):
        found = call(x)
    assert_close(found, expected, check_stride=True)


def test_normalizing_far_from_zero(mps):
    x = torch.randn(2, 900) + 1000
    with tiny(mps, LIMIT), expect_tiling("layer_norm"):
        result = F.layer_norm(x.to(mps), [900])
    assert_close(result.cpu(), F.layer_norm(x.double(), [900]).float(), rtol=0, atol=1e-3)


def test_batch_norm_keeps_its_running_statistics(mps):
    x, layers = torch.randn(20, 3, 9) * 3 + 5, [torch.nn.BatchNorm1d(3) for _ in range(2)]
    layers[0](x)
    with tiny(mps, LIMIT), expect_tiling("batch_norm"):
        layers[1].to(mps)(x.to(mps))
    assert_close(layers[1].cpu().state_dict(), layers[0].state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
@pytest.mark.parametrize("name", ["max", "min"])
def test_extremes_keep_nan_and_the_first_of_equals(name, dtype, mps):
    x = torch.randint(9, (4, 300)).to(dtype)
    if dtype.is_floating_point:
        x[1, [220, 290]] = torch.nan
    extreme, where = getattr(torch, name), getattr(torch, f"arg{name}")

    def call(x):
        return extreme(x), *extreme(x, 1), where(x, 0), where(x.T), where(x, keepdim=True)

    with tiny(mps, LIMIT), expect_tiling(name):
        found = call(x.to(mps))
    assert_close(found, call(x), rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("order", [0, 1, 2, 3.5, -1, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_every_vector_norm(dtype, order, mps):
    x = torch.randn(3, 500, dtype=dtype)
    x[0, ::2] = 0
    with tiny(mps, LIMIT), expect_tiling("norm"):
        found = torch.linalg.vector_norm(x.to(mps), order, 1)
    assert_close(found.cpu(), torch.linalg.vector_norm(x, order, 1))


def test_strided_zeros_need_their_override(mps):
    x = torch.ones(30, 30).to(mps)
    with simulated_mps.tiny(LIMIT):
        with unpatched(), pytest.raises(simulated_mps.Violation):
            x[:, ::2].zero_()
        with expect_tiling("zero"):
            x[:, ::2].zero_()
    assert x.cpu().sum(0).tolist() == [0, 30] * 15


def test_cat_promotes_skips_empty_vectors_and_takes_out(mps):
    parts = [torch.arange(300).view(3, 100), torch.empty(0), torch.randn(2, 100).half()]
    on_device, out = [part.to(mps) for part in parts], torch.empty(0, device=mps)
    with tiny(mps, LIMIT), expect_tiling("cat"):
        results = torch.cat(on_device), torch.cat(on_device, out=out)
    assert results[1] is out
    for result in results:
        assert_close(result.cpu(), torch.cat(parts), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["scatter_add", "conv2d", "group_norm"])
def test_running_out_of_memory_in_a_tile_changes_nothing(name, mps):
    _, call, shapes = CALLS[name]
    exact, tensors = leaves(shapes, mps)
    for allocation in (9, 14, 19, 30):
        with tiny(mps, 2 * LIMIT), torch.no_grad():
            simulated_mps.fail_allocation(allocation)
            result = call(*tensors)
            assert_close(result.cpu(), call(*exact).float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (IndexError, "index 300 is out of bounds", lambda x: x.index_select(0, rows(x, 0, 300))),
        (IndexError, "must be a vector", lambda x: x.index_select(0, rows(x, [0]))),
        (RuntimeError, "int32 or int64", lambda x: x.index_select(0, rows(x, 0.5))),
        (RuntimeError, "index -1 is out", lambda x: x.gather(0, rows(x, [-1]))),
        (RuntimeError, "Size does not match", lambda x: x.gather(0, rows(x, [0, 0, 0]))),
        (
            RuntimeError,
            "index 300",
            lambda x: x.scatter_(0, rows(x, [0], [300]), x.new_zeros(2, 1)),
        ),
        (RuntimeError, "overlaps", lambda x: x.index_add_(0, rows(x, 5), x[:1])),
        (
            RuntimeError,
            "Number of indices",
            lambda x: x.index_add_(0, rows(x, 5), x.new_ones(2, 2)),
        ),
        (RuntimeError, "must match", lambda x: torch.cat([x, x.T])),
        (RuntimeError, "same device", lambda x: torch.cat([x, x.cpu()])),
        (RuntimeError, "does not match", lambda x: F.conv1d(x.T, x.new_ones(1, 3, 1))),
        (RuntimeError, "same dtype", lambda x: F.conv1d(x.T, x.new_ones(1, 2, 1).half())),
    ],
)
def test_bad_input_is_refused_before_any_write(error, text, call, mps):
    x = torch.ones(300, 2).to(mps)
    with tiny(mps, LIMIT), pytest.raises(error, match=text):
        call(x)
    assert x.cpu().eq(1).all()


@pytest.mark.parametrize("name", ["gather", "index_select", "scatter_add", "index_add", "cat"])
def test_torchs_own_samples(name, mps):
    function = getattr(torch, name)
    with expect_tiling(name):
        for sample in itertools.islice(opinfo.samples(name), 12):
            moved = sample.to(mps)
            with tiny(mps, 12):
                result = function(*moved.args, **moved.kwargs)
            assert_close(result.cpu(), function(*sample.args, **sample.kwargs))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv2d(x, x[:, :, :2, :2].contiguous(memory_format=torch.channels_last)),
        lambda x: F.interpolate(x.contiguous(memory_format=torch.channels_last)[:, :, 1:], (9, 9)),
        lambda x: x.mT.scatter(0, picks(x, (1, 2, 2, 2), 2), x),
        lambda x: x.mT.index_add(0, rows(x, 1, 0), x.mT),
        lambda x: torch.where(x.mT > 0, x.mT, 0),
    ],
)
def test_results_have_torchs_strides(call, mps):
    x = torch.randn(2, 3, 7, 6)
    with torch_tiled.config(max_elements=LIMIT):
        result = call(x.to(mps))
    assert result.stride() == call(x).stride()
    assert_close(result.cpu(), call(x))
