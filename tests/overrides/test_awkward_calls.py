"""Views, values and dtypes that torch's own samples lack."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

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
