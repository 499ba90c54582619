"""What each call asks of a GPU: its launches, torch's kernels, waits, and reads on the host."""

import math
from functools import partial

import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.metal import launches
from tests.support.tiling import expect_tiling
from torch_tiled import quant
from torch_tiled.backends.gpu import euclidean
from torch_tiled.tiling import pacing

CENTRING = "find_centre centre_points centre_points"
SEARCHING = "gather_rows choose_centres split_rows gather_rows split_rows search_points"
DIRECT_SEARCH = "gather_rows gather_rows search_points"


def backward(function, *inputs):
    """The backward pass alone."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    return partial(torch.autograd.grad, result, inputs, torch.ones_like(result), retain_graph=True)


def fake_quantize(x, scale=0.1, zero_point=3):
    return quant.fake_quantize(x, scale, zero_point, -8, 7)


def linear(x, rows):
    return partial(quant.nf4_linear, x[:rows], quant.to_nf4(x, double_quant=True))


# For a (300, 64) tensor: the call, our launches, torch's kernels, and the reads on the host.
CALLS = {
    "cdist": (
        lambda x: partial(torch_tiled.cdist, x[:70], x),
        f"{CENTRING} finish_distances distances",
        "bmm",
        0,
    ),
    "cdist, backward": (
        lambda x: backward(torch_tiled.cdist, x[:70], x),
        2 * f"{CENTRING} weigh_pairs finish_gradient ",
        "bmm bmm",
        0,
    ),
    "cdist, p=1": (lambda x: partial(torch_tiled.cdist, x[:70], x, 1), "distances", "", 0),
    "knn": (lambda x: partial(torch_tiled.knn, x[:4], x, 3), f"{SEARCHING} write_results", "mm", 0),
    "knn, few dimensions": (
        lambda x: partial(torch_tiled.knn, x[:4, :3], x[:, :3], 3),
        f"{DIRECT_SEARCH} write_results",
        "",
        0,
    ),
    "radius": (
        lambda x: partial(torch_tiled.radius, x[:4, :3], x[:, :3], 0.5),
        f"{DIRECT_SEARCH} {DIRECT_SEARCH} write_results",
        "copy_ copy_ copy_",
        1,
    ),
    "histc": (
        lambda x: partial(torch_tiled.histc, x, 100, -3, 3),
        "count_floats",
        "zero_ copy_",
        0,
    ),
    "quantile": (lambda x: partial(torch_tiled.quantile, x, 0.5), "count_digits " * 3, None, 3),
    "fake_quantize": (lambda x: partial(fake_quantize, x), "quantize", "", 0),
    "fake_quantize, backward": (lambda x: backward(fake_quantize, x), "apply_mask", "", 0),
    "fake_quantize, learnable": (
        lambda x: backward(fake_quantize, x, x.new_full((1,), 0.1), x.new_zeros(1)),
        "gradients add_shares",
        "",
        0,
    ),
    "to_nf4": (lambda x: partial(quant.to_nf4, x), "sum_scales encode", None, 1),
    "dequantize": (lambda x: quant.to_nf4(x).dequantize, "decode", "", 0),
    "nf4_linear, one row": (lambda x: linear(x, 1), "multiply_one_row", "", 0),
    "nf4_linear, five rows": (lambda x: linear(x, 5), "multiply_rows", "", 0),
    "nf4_linear, many rows": (lambda x: linear(x, 99), "decode", "mm", 0),
}


@pytest.fixture
def x(native_mps, monkeypatch):
    monkeypatch.setattr(euclidean, "_LEAST_WORK", 0)
    pacing.wait(native_mps)
    return torch.randn(300, 64).to(native_mps)


@pytest.mark.parametrize("name", CALLS)
def test_launches_waits_and_reads(x, name):
    prepare, ours, torchs, reads = CALLS[name]
    call = prepare(x)
    with launches() as launched, simulated_mps.watch() as seen:
        call()
    assert [launch.name for launch in launched] == ours.split()
    assert (seen.synchronizations, seen.host_reads) == (0, reads)
    assert torchs is None or seen.ops == torchs.split()


@pytest.mark.parametrize(
    ("op", "budget", "call"),
    [
        ("cdist", 200_000, lambda x: torch_tiled.cdist(x[:130], x)),
        ("cdist_backward", 200_000, lambda x: backward(torch_tiled.cdist, x[:130], x)()),
        ("knn", 80_000, lambda x: torch_tiled.knn(x[:4], x, 3)),
    ],
)
def test_tiles_keep_to_the_budget_and_read_nothing_between_them(x, op, budget, call):
    with torch_tiled.config(memory_budget=budget), expect_tiling(op), simulated_mps.watch() as seen:
        call(x)
    results = 4 * 3 * 12 if op == "knn" else 2 * 130 * 300 * 4 + x.nbytes * 3 // 2
    assert torch_tiled.stats()[op].route == "metal, products"
    assert seen.host_reads == 0 and seen.peak_bytes <= budget + results


def test_points_are_prepared_once_for_all_tiles_of_queries(x, monkeypatch):
    monkeypatch.setattr("torch_tiled.backends.gpu.searching._MOST_ENTRIES", 6)
    with launches() as launched, expect_tiling("knn"):
        torch_tiled.knn(x[:6], x, 3)
    names = [launch.name for launch in launched]
    assert (names.count("choose_centres"), names.count("search_points")) == (1, 3)


@pytest.mark.parametrize("axis", [None, 1])
def test_numbers_reach_the_kernel_as_arguments(x, axis):
    with launches() as launched, simulated_mps.watch() as seen:
        result = quant.fake_quantize(x, 0.25, 3, -8, 7, axis=axis)
    assert seen.ops == [] and (-8.0, 7.0, 0.25, 3.0) in [
        each for each in launched[0].arguments if isinstance(each, tuple)
    ]
    assert torch.equal(result.cpu(), torch.fake_quantize_per_tensor_affine(x.cpu(), 0.25, 3, -8, 7))


@pytest.mark.parametrize("interpolation", ["higher", "lower"])
def test_infinities_have_their_places_in_a_quantile(x, interpolation):
    values = x.cpu().view(-1)
    values[:300], values[300:500] = math.inf, -math.inf
    q = torch.tensor([0.0, 0.01, 0.011, 0.98, 0.99, 1.0])
    found = torch_tiled.quantile(values.to(x.device), q.tolist(), interpolation=interpolation)
    assert torch_tiled.stats()["quantile"].route == "metal"
    assert torch.equal(
        found.cpu(), values.double().quantile(q.double(), interpolation=interpolation).float()
    )
