"""The p-norm along the last dimension, and its derivatives, at any magnitude that floats hold."""

import math

import torch
from torch import Tensor


def norm_(differences: Tensor, p: float) -> Tensor:
    """The norms. It overwrites its argument, and holds up to three tensors of the result's size."""
    sizes = differences.abs_()
    if p == 0:
        return sizes.ceil_().clamp_(max=1).sum(-1)
    if p == 1:
        return sizes.sum(-1)
    largest = sizes.amax(-1)
    if p == math.inf:
        return largest
    # Powers of ratios to the largest neither overflow nor, where they matter, underflow.
    scale = _zero_as_one_(largest.nan_to_num_(nan=1.0, posinf=1.0))
    total = _ratio_power_(sizes, scale.unsqueeze(-1), p).sum(-1)
    if p > 1:
        return _power_(total, 1 / p).mul_(scale)
    half_way = _power_(total, 0.5 / p)  # The whole root may overflow where the norm does not.
    return scale.mul_(half_way).mul_(half_way)


def norm_gradient_(differences: Tensor, norms: Tensor | None, p: float) -> Tensor:
    """The derivative of each norm by each difference: 0 where a difference is 0.

    It may overwrite `differences`, and holds up to two more tensors of their size. For p=1 it
    needs no norms.
    """
    if norms is None or p == 1:
        return _signs(differences)
    norms = norms.unsqueeze(-1)
    if p == 2:
        return differences.div_(_zero_as_one_(norms.clone()))
    signs = _signs(differences)
    sizes = differences.abs_()
    if p == math.inf:
        return signs.mul_(sizes == norms)
    return _slope_power_(sizes, norms, p - 1).mul_(signs)


def norm_curvature_(differences: Tensor, norms: Tensor, directions: Tensor, p: float) -> Tensor:
    """Each norm's Hessian times a direction, for 0 < p < inf. It overwrites `differences`."""
    gradient = norm_gradient_(differences.clone(), norms, p)
    norms = norms.unsqueeze(-1)
    along_gradient = gradient.mul_((gradient * directions).sum(-1, keepdim=True))
    if p == 2:
        diagonal = differences.copy_(directions)
    else:
        diagonal = _slope_power_(differences.abs_(), norms, p - 2).mul_(directions)
    return diagonal.sub_(along_gradient).mul_(p - 1).div_(norms).masked_fill_(norms == 0, 0)


def weigh_(terms: Tensor, weights: Tensor, norms: Tensor | None) -> Tensor:
    """Scales each pair's terms. A pair at distance 0 has none, even if its weight is infinite."""
    if norms is not None:
        weights = weights.masked_fill(norms == 0, 0)
    return terms.mul_(weights.unsqueeze(-1))


def _signs(values: Tensor) -> Tensor:
    return values.sign().masked_fill_(values.isnan(), math.nan)


def _zero_as_one_(values: Tensor) -> Tensor:
    return values.masked_fill_(values == 0, 1)


def _power_(values: Tensor, exponent: float) -> Tensor:
    return values.pow_(min(exponent, torch.finfo(values.dtype).max))


def _ratio_power_(sizes: Tensor, norms: Tensor, exponent: float) -> Tensor:
    if exponent >= 1:
        return _power_(sizes.div_(norms), exponent)
    # The ratio may underflow where this power of it does not. Its fourth root never does.
    return _power_(sizes.sqrt_().sqrt_().div_(norms.sqrt().sqrt_()), 4 * exponent)


def _slope_power_(sizes: Tensor, norms: Tensor, exponent: float) -> Tensor:
    is_zero = sizes == 0
    return _ratio_power_(sizes, norms, exponent).masked_fill_(is_zero, 0)
