"""Views, values and dtypes that torch's own samples lack."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_tiled
from tests.support.tiling import expect_tiling, patched, playing, tiny


@pytest.fixture(autouse=True)
def _most_ops_are_unsafe(mps):
    with playing("2.10"):
        yield


def assert_tiles_alike(op, call, x, mps, limit=100):
    moved = x.to(mps)
    with tiny(mps, limit), expect_tiling(op):
        found = call(moved)
    assert_close(found.cpu(), call(x.clone()), equal_nan=True)


@pytest.mark.parametrize("reading", [torch.conj, torch._neg_view])
def test_a_copy_onto_itself_applies_a_lazy_sign(reading, mps):
    x = torch.randn(16, 16, dtype=torch.complex64)
    assert_tiles_alike("copy", lambda x: x.T.copy_(reading(x).T), x, mps)


def test_a_copy_between_buffers_whose_pointers_coincide(mps):
    """On a Mac a view's pointer is its buffer's handle plus an offset, and so may be another's."""
    source, out = torch.randn(16, 16).to(mps), torch.zeros(17, 16).to(mps)[1:]
    with tiny(mps, 100), mock.patch.object(torch.Tensor, "data_ptr", lambda _: 4096):
        out.T.copy_(source.T)
    assert torch.equal(out, source)


@pytest.mark.parametrize("view", [lambda x: x[1:].expand(2, 15, 16), lambda x: x.unfold(0, 3, 2)])
@pytest.mark.parametrize(("op", "values"), [("zero", []), ("fill", [3])])
def test_a_view_that_overlaps_itself_can_be_filled(op, values, view, mps):
    def fill(x):
        getattr(view(x), f"{op}_")(*values)
        return x

    assert_tiles_alike(op, fill, torch.randn(16, 16), mps)


def test_filling_with_an_element_of_its_own(mps):
    assert_tiles_alike("fill", lambda x: x.fill_(x[3, 3]), torch.randn(16, 16), mps)


@pytest.mark.filterwarnings("ignore:.*was resized")
def test_addbmm_in_place_grows_a_self_that_broadcasts(mps):
    x = torch.randn(2, 16, 16).round()
    assert_tiles_alike("addbmm", lambda x: x.new_ones(16).addbmm_(x, x), x, mps)


OVERLAPPING = {
    "expanded": lambda x: x[:1].expand(16, 16),
    "unfolded": lambda x: x.unfold(0, 3, 2),
    "interleaved": lambda x: x.as_strided((2, 60), (3, 2), 5),
}


def first_row(view):
    return torch.zeros(1, dtype=torch.int64, device=view.device)


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")
@pytest.mark.parametrize("view", OVERLAPPING)
@pytest.mark.parametrize(
    ("op", "write"),
    [
        ("masked_fill", lambda v: v.masked_fill_(torch.arange(v.numel()).view_as(v).to(v) < 9, 3)),
        ("index_fill", lambda v: v.index_fill_(0, first_row(v), -0.0)),
        ("triu", lambda v: v.triu_(100)),
        ("relu", torch.relu_),
        ("copy", lambda v: v.copy_(v.new_ones(()))),
    ],
)
def test_writing_to_a_view_that_overlaps_itself(op, write, view, mps):
    """The first two change an element through only one of its names."""

    def call(x):
        write(OVERLAPPING[view](x))
        return torch.stack([x, x.signbit()])

    x = torch.randn(16, 16)
    x[0, :2] = torch.tensor([0, torch.nan])
    if view == "expanded" and op in ("relu", "copy"):
        with tiny(mps, 100), pytest.raises(RuntimeError, match="single memory location"):
            call(x.to(mps))
    else:
        assert_tiles_alike(op, call, x, mps)


@pytest.mark.parametrize("number", [300, -1, 44, 2.5, 2**40])
@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("isin", torch.isin),
        ("isin", lambda x, number: torch.isin(number, x)),
        ("isin", lambda x, number: torch.isin(number, x, invert=True)),
        ("searchsorted", torch.searchsorted),
        ("bucketize", lambda x, number: torch.bucketize(number, x)),
    ],
)
def test_a_number_that_the_dtype_cannot_hold(op, call, number, mps):
    x = torch.arange(256).to(torch.uint8)
    assert_tiles_alike(op, lambda x: call(x, number), x, mps)


@pytest.mark.parametrize("op", ["median", "nanmedian"])
def test_a_median_is_deterministic_except_on_cuda(op, mps, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert_tiles_alike(op, lambda x: torch.stack(getattr(x, op)(1)), torch.randn(16, 16), mps)


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("upsample", lambda x, _: F.interpolate(x, scale_factor=2)),
        ("upsample", lambda x, _: F.interpolate(x.flatten(2), 9, mode="nearest-exact")),
        ("pad", lambda x, _: F.pad(x, (1, 1, 1, 1), "reflect")),
        ("convolution_backward", F.conv2d),
    ],
)
def test_an_empty_batch(op, call, mps):
    def train(*tensors):
        result = call(*(each.requires_grad_() for each in tensors))
        return result, torch.autograd.grad(result.sum(), tensors, materialize_grads=True)

    tensors = torch.randn(0, 3, 16, 16), torch.randn(2, 3, 2, 2)
    torch_tiled.stats(reset=True)
    with tiny(mps, 100), torch_tiled.config(fallback="error"):
        found = train(*(each.to(mps) for each in tensors))
    assert_close(found, train(*tensors), check_device=False)
    assert op in torch_tiled.stats()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0)])
def test_bags_under_vmap(in_dims, mps):
    def bags(indices, table):
        return F.embedding_bag(indices, table, mode="mean", padding_idx=7)

    both = torch.tensor([[[7, 1], [299, 1]], [[4, 7], [7, 7]]]), torch.randn(2, 300, 4)
    inputs = [each if dim == 0 else each[0] for each, dim in zip(both, in_dims, strict=True)]
    mapped = torch.vmap(bags, in_dims)
    torch_tiled.stats(reset=True)
    with tiny(mps, 100), torch_tiled.config(fallback="error"):
        found = mapped(*(each.to(mps) for each in inputs))
    assert_close(found.cpu(), mapped(*inputs))
    assert "embedding_bag" in torch_tiled.stats()


def test_an_infinity_zeroes_the_rest_of_an_rms_norm(mps):
    x = torch.randn(2, 150)
    x[0, 7] = torch.inf
    assert_tiles_alike("rms_norm", lambda x: F.rms_norm(x, [150], x[1]), x, mps)


def test_resampling_ignores_the_default_dtype(mps, request):
    x = torch.randn(1, 1, 5000)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    assert_tiles_alike("upsample", lambda x: F.interpolate(x, 5001), x, mps)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
def test_narrow_weights_of_a_bincount_do_not_wrap(dtype, mps):
    bins, weights = torch.arange(600) % 2, torch.ones(600, dtype=dtype)
    expected = bins.bincount(weights)
    with tiny(mps, 100), expect_tiling("bincount"):
        assert bins.to(mps).bincount(weights.to(mps)).tolist() == expected.tolist()
    with patched("cpu", "bincount"), tiny("cpu", 100), expect_tiling("bincount"):
        assert_close(bins.bincount(weights), expected)


@pytest.mark.parametrize("size", [(17, 70), (60, 25)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_of_a_plane_that_is_cut(mode, size, mps):
    x = torch.randn(1, 1, 32, 32)
    assert_tiles_alike(
        "upsample", lambda x: F.interpolate(x, size, mode=mode, antialias=True), x, mps, 800
    )


@pytest.mark.parametrize("op", ["nansum", "sum", "any", "all"])
def test_an_empty_list_of_dimensions(op):
    x = torch.randn(16, 16).round()
    expected = getattr(x, op)([])
    with patched("cpu", op), tiny("cpu", 100), expect_tiling(op):
        found = getattr(x, op)([])
    assert_close(found, expected)


def test_a_diagonal_far_outside(mps):
    assert_tiles_alike("triu", lambda x: x.triu(2**63 - 1), torch.randn(16, 16), mps)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("weight", lambda x: F.nll_loss(x, x[0].long(), x[0].repeat(2))),
        ("side", lambda x: torch.searchsorted(x[0], x, side="up")),
        ("side", lambda x: torch.searchsorted(x[0], x, side="left", right=True)),
        ("sorter", lambda x: torch.searchsorted(x[0], x, sorter=x[0, :8].long())),
        ("boundaries", lambda x: torch.bucketize(x, x)),
    ],
)
def test_what_torch_refuses_is_refused(name, call, mps):
    x = torch.zeros(16, 16, device=mps)
    with tiny(mps, 100), pytest.raises(RuntimeError, match=name):
        call(x)
