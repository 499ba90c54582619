"""Every public op, as one row. The tests beside this file hold each row to every promise."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_tiled as tt
from torch_tiled.backends.shared.nf4_layout import LEVELS

SMALL, LARGE = 27, 640  # Sizes for tiny limits and for a small budget.
MAX_ELEMENTS = 600  # Under which every op must tile at the small size.


@dataclass(frozen=True)
class Op:
    name: str  # The public name, then a variant.
    call: Callable
    stock: Callable  # The same in plain torch.
    shapes: Callable[[int], Sequence[tuple]]  # Of the inputs at a size, which may be 0.
    _: KW_ONLY
    bad: tuple[Callable, type]  # A call that must be refused, and the type of its error.
    huge: Sequence[tuple] | None = None  # Shapes whose result no machine holds.
    stock_is_patched: bool = False
    differentiable: bool = True
    traceable: bool = True  # Not so for generators, or results whose shape depends on the data.
    takes_empty: bool = True  # Or else it refuses, as torch does.

    @property
    def public_name(self):
        return self.name.split()[0]

    @property
    def streams(self):
        """Its `call` gathers tiles on the host."""
        return self.name.startswith("iter_")

    def inputs(self, size, device="cpu"):
        generator = torch.Generator().manual_seed(size)
        return [torch.randn(shape, generator=generator).to(device) for shape in self.shapes(size)]

    def run(self, inputs, call=None):
        """The results, then the gradients of the inputs."""
        inputs = [each.detach().requires_grad_(self.differentiable) for each in inputs]
        results = tree_leaves((call or self.call)(*inputs))
        if not self.differentiable:
            return results
        (first,) = (each for each in results if each.requires_grad)
        weights = torch.arange(first.numel()).cos().view(first.shape).to(first.dtype)
        gradients = torch.autograd.grad(first, inputs, weights.to(first.device))
        return [each.detach() for each in (*results, *gradients)]

    def expected(self, inputs):
        return self.run([each.cpu() for each in inputs], self.stock)


def assert_same(found, expected):
    """Integers are equal, and floats agree to rounding."""
    found, expected = tree_leaves(found), tree_leaves(expected)
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 2e-5 if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=tolerance, rtol=tolerance)


def _gathered(iterate, stock):
    def call(a, b):
        full = torch.empty(stock(a.to("meta"), b.to("meta")).shape, device="cpu")
        for index, tile in iterate(a, b):
            full[index] = tile.cpu()
        return full

    return call


def _exact_cdist(x, y, p=2.0):
    return torch.cdist(x, y, p, compute_mode="donot_use_mm_for_euclid_dist")


def _stock_knn(x, y):
    distances, indices = _exact_cdist(x, y).sort(stable=True)
    return distances[..., :3], indices[..., :3]


def _stock_radius(x, y):
    distances, indices = _exact_cdist(x, y).sort(stable=True)
    near = distances <= 3.0
    return F.pad(near.sum(1).cumsum(0), (1, 0)), indices[near], distances[near]


def _through_nf4(weight):
    packed = tt.quant.to_nf4(weight)
    return packed.dequantize(), packed.codes, packed.scales


def _stock_nf4(weight):
    """Each value becomes the nearest of 16 levels, scaled by the largest in its block of 64."""
    levels, scales = torch.tensor(LEVELS), weight.abs().amax(1, keepdim=True)
    nearest = ((weight / scales)[..., None] - levels).abs().argmin(-1)
    codes = (16 * nearest[:, 0::2] + nearest[:, 1::2]).to(torch.uint8)
    return levels[nearest] * scales, codes.flatten(), scales.flatten()


def _nf4(name, bad):
    return Op(
        name,
        _through_nf4,
        _stock_nf4,
        lambda n: [(n * n // 32, 64)],
        bad=bad,
        differentiable=False,
        traceable=False,
    )


def _batches(n):
    return (2, n, 8), (2, 8, n)


def _matrices(n):
    return (2 * n, 8), (8, n)


def _points(n):
    return (2 * n, 12), (n + 3, 12)


def _values(n):
    return [(2 * n, n)]


def _product(name, shapes, huge, stock=None):
    call = getattr(tt, name)
    return Op(
        name,
        call,
        stock or getattr(torch, name),
        shapes,
        bad=(lambda *inputs: call(*inputs[:-1], inputs[-1].half()), RuntimeError),
        huge=huge,
        stock_is_patched=True,
    )


def _cdist(p):
    return Op(
        f"cdist p={p}",
        lambda x, y: tt.cdist(x, y, p),
        lambda x, y: _exact_cdist(x, y, p),
        _points,
        bad=(lambda x, y: tt.cdist(x, y, -p), RuntimeError),
        huge=_points(2**24),
        stock_is_patched=True,
    )


def _quantile(name):
    call, stock = getattr(tt, name), getattr(torch, name)
    return Op(
        name,
        lambda x: call(x, 0.3, 1),
        lambda x: stock(x, 0.3, 1),
        lambda n: [(2, n * n)],
        bad=(lambda x: call(x, 1.5), RuntimeError),
        stock_is_patched=True,
        takes_empty=False,
    )


_NF4_WEIGHT = tt.quant.to_nf4(torch.arange(40 * 64).sin().view(40, 64) / 8)
_DENSE_WEIGHT = _NF4_WEIGHT.dequantize()

N = 2**24
OPS = [
    _product("bmm", _batches, _batches(N)),
    _product("mm", _matrices, _matrices(N)),
    _product("matmul", lambda n: [(2, 1, n, 8), (2, 8, n)], _batches(N)),
    _product("baddbmm", lambda n: [(n, n), *_batches(n)], [(1,), *_batches(N)]),
    _product("addmm", lambda n: [(n,), *_matrices(n)], [(1,), *_matrices(N)]),
    _product("linear", lambda n: [(2, n, 8), (n, 8), (n,)], _points(N), F.linear),
    Op(
        "iter_bmm",
        _gathered(tt.iter_bmm, torch.bmm),
        torch.bmm,
        _batches,
        bad=(lambda a, b: tt.iter_bmm(a, a), RuntimeError),
        differentiable=False,
        traceable=False,
    ),
    _cdist(2.0),
    _cdist(1.0),
    Op(
        "iter_cdist",
        _gathered(tt.iter_cdist, torch.cdist),
        _exact_cdist,
        _points,
        bad=(lambda x, y: tt.iter_cdist(x, y[:, :3]), RuntimeError),
        differentiable=False,
        traceable=False,
    ),
    Op(
        "knn",
        lambda x, y: tt.knn(x, y, 3),
        _stock_knn,
        _points,
        bad=(lambda x, y: tt.knn(x, y, 3, metric="taxi"), ValueError),
        huge=[(2**42, 12), (5, 12)],
    ),
    Op(
        "radius",
        lambda x, y: tt.radius(x, y, 3.0),
        _stock_radius,
        _points,
        bad=(lambda x, y: tt.radius(x, y, -1.0), ValueError),
        traceable=False,
    ),
    Op(
        "attention",
        lambda q, k, v: tt.attention(q, k, v, is_causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda n: [(2, n, 12), (2, n + 1, 12), (2, n + 1, 4)],
        bad=(lambda q, k, v: tt.attention(q, k, v, dropout_p=2.0), RuntimeError),
        huge=[(1, 2**42, 8), (1, 4, 8), (1, 4, 4)],
        stock_is_patched=True,
    ),
    Op(
        "softmax",
        lambda x: tt.softmax(x, 0),
        lambda x: torch.softmax(x, 0),
        _values,
        bad=(lambda x: tt.softmax(x, 2), IndexError),
        huge=_values(N),
        stock_is_patched=True,
    ),
    Op(
        "histc",
        lambda x: tt.histc(x, 7, -2, 2),
        lambda x: torch.histc(x, 7, -2, 2),
        _values,
        bad=(lambda x: tt.histc(x, 0), RuntimeError),
        stock_is_patched=True,
        differentiable=False,
    ),
    _quantile("quantile"),
    _quantile("nanquantile"),
    Op(
        "fake_quantize",
        lambda x: tt.quant.fake_quantize(x, 0.125, 3, 0, 15),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.125, 3, 0, 15),
        _values,
        bad=(lambda x: tt.quant.fake_quantize(x, -1.0, 3, 0, 15), RuntimeError),
        huge=_values(N),
    ),
    _nf4("to_nf4", (lambda weight: tt.quant.to_nf4(weight, block_size=7), ValueError)),
    _nf4("dequantize", (tt.quant.dequantize, TypeError)),
    Op(
        "nf4_linear",
        lambda x, bias: tt.quant.nf4_linear(x, _NF4_WEIGHT.to(bias.device), bias),
        lambda x, bias: F.linear(x, _DENSE_WEIGHT, bias),
        lambda n: [(n * n // 32, 64), (40,)],
        bad=(lambda x, bias: tt.quant.nf4_linear(x[:, 1:], _NF4_WEIGHT), RuntimeError),
        huge=[(2**42, 64), (40,)],
    ),
]


def for_each_op(where=lambda op: True):
    return pytest.mark.parametrize("op", list(filter(where, OPS)), ids=lambda op: op.name)
