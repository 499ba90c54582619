"""Accurate Euclidean distances of one tile, and their gradient, at the speed of a matrix product.

`|a|^2 + |b|^2 - 2ab` cancels when two points lie much closer to each other than to the origin. So
the points are centred, and a pair whose squared distance is still a small share of its squared
norms is recomputed from its differences. All tensors here are (batch, points, ...).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.portable.distance_norms import norm_, norm_gradient_, weigh_
from torch_tiled.backends.shared.distances import PairNest, Pairs
from torch_tiled.common import tape
from torch_tiled.tiling import limits_for

TRUSTED_SHARE = 0.25  # Of the summed squared norms. An eighth lets errors pass 1e-5.

# A GEMM may add its terms one after another, so long rows are summed in blocks, and those in runs.
_BLOCK_DIMS, _BLOCKS_IN_A_RUN = 256, 16
# With fewer dimensions too many pairs cancel, and with fewer points products save nothing.
_LEAST_DIMS, _LEAST_POINTS = 6, 8


class Centred(NamedTuple):
    points: Tensor
    squared_norms: Tensor


def suits_products(pairs: Pairs) -> bool:
    return pairs.allows_products(_LEAST_DIMS, _LEAST_POINTS) and (
        pairs.working_dtype == torch.float64 or has_full_precision_products(pairs.device)
    )


@tape.step
def has_full_precision_products(device: torch.device) -> bool:
    """False if the program lets float32 products round their inputs to TF32 or bfloat16."""
    backend = {"cpu": torch.backends.mkldnn, "cuda": torch.backends.cuda}.get(device.type)
    return backend is None or backend.matmul.fp32_precision in ("none", "ieee")


def declare_temporaries(nest: PairNest) -> None:
    """The most that `distances` or `gradient` holds, which is when every pair is recomputed."""
    nest.temporary(nest.of_x1, copies=4)
    nest.temporary(nest.of_x2, copies=2)
    nest.temporary(nest.of_pairs, copies=5)
    nest.temporary(nest.of_pairs, torch.int64, copies=2)
    nest.temporary([*nest.batch, nest.rows], torch.int64, copies=8)


def centre(x1: Tensor, x2: Tensor) -> tuple[Centred, Centred]:
    """Both sets of points, moved so that the mean of x2 is the origin."""
    origin = x2.mean(-2, keepdim=True).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)

    def moved(points: Tensor) -> Centred:
        points = points - origin
        norms = points.square().sum(-1)
        is_huge = norms > torch.finfo(norms.dtype).max / 4  # A sum of four could overflow.
        return Centred(points, norms.masked_fill_(is_huge, torch.inf))

    return moved(x1), moved(x2)


def inner_products(a: Tensor, b: Tensor, out: Tensor, spare: Tensor) -> Tensor:
    """`a @ b.mT` into `out`, with an error that barely grows with the length of the rows."""
    block = min(_BLOCK_DIMS, limits_for(a.device).max_inner)
    starts = range(0, a.shape[-1], block)
    for first in range(0, len(starts), _BLOCKS_IN_A_RUN):
        total = spare if first else out
        for start in starts[first : first + _BLOCKS_IN_A_RUN]:
            left, right = (x[..., start : start + block] for x in (a, b))
            if start == starts[first]:
                torch.bmm(left, right.mT, out=total)
            else:
                total.baddbmm_(left, right.mT)
        if first:
            out.add_(total)
    return out


def distances(
    x1: Tensor, x2: Tensor, out: Tensor, squares: Tensor, norms: Tensor, *, checked: bool = True
) -> None:
    """Fills `out`. `squares` and `norms` are contiguous room of the same shape."""
    first, second = centre(x1, x2)
    inner_products(first.points, second.points, squares, norms)
    _add_norms(first, second, norms)
    del first, second
    torch.add(norms, squares, alpha=-2, out=squares)
    if not checked:
        torch.sqrt(squares.clamp_(min=0), out=out)
        return
    margins = torch.add(squares, norms, alpha=-TRUSTED_SHARE, out=norms)
    doubtful = _doubtful(margins)
    torch.sqrt(squares, out=out)
    for batch, row, column in _in_groups(doubtful, out, x1.shape[-1]):
        out[batch, row, column] = norm_(x1[batch, row].sub_(x2[batch, column]), 2)


def gradient(x1: Tensor, x2: Tensor, grad: Tensor, lengths: Tensor, spare: Tensor) -> Tensor:
    """The sum over j of `grad[i, j] * (x1[i] - x2[j]) / lengths[i, j]`."""
    first, second = centre(x1, x2)
    margins = _add_norms(first, second, spare).mul_(-TRUSTED_SHARE).addcmul_(lengths, lengths)
    doubtful = _doubtful(margins)
    weights = torch.div(grad, lengths, out=spare)
    if doubtful is not None:
        weights.view(-1).index_fill_(0, doubtful, 0)
    total = first.points.mul_(weights.sum(-1, keepdim=True)).sub_(torch.bmm(weights, second.points))
    for batch, row, column in _in_groups(doubtful, grad, x1.shape[-1]):
        own = lengths[batch, row, column]
        terms = norm_gradient_(x1[batch, row].sub_(x2[batch, column]), own, 2)
        weigh_(terms, grad[batch, row, column], own)
        total.index_put_((batch, row), terms, accumulate=True)
        del terms
    return total


def _add_norms(first: Centred, second: Centred, out: Tensor) -> Tensor:
    return torch.add(first.squared_norms.unsqueeze(-1), second.squared_norms.unsqueeze(-2), out=out)


def _doubtful(margins: Tensor) -> Tensor | None:
    """The flat positions whose margin is negative, NaN, or so small that squares underflow."""
    least = torch.finfo(margins.dtype).tiny * 2.0**46
    if margins.amin().item() > least:
        return None
    return (margins > least).logical_not_().view(-1).nonzero().view(-1)


def _in_groups(
    positions: Tensor | None, matrices: Tensor, dims: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Indices of so few pairs at a time that their differences fit in the declared temporaries."""
    if positions is None:
        return
    count, rows, columns = matrices.shape
    for group in positions.split(count * rows * max(columns // dims, 1)):
        yield group // (rows * columns), group // columns % rows, group % columns
