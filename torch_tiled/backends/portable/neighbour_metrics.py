"""The six metrics in plain torch ops: exact scores, cheap lower bounds on them, and derivatives."""

import math

import torch
from torch import Tensor

from torch_tiled.backends.portable import distance_products as products
from torch_tiled.backends.shared.keys import power_of_two

_SUMS_OF_SIZES = ("manhattan", "chebyshev")
_COARSEST_PRODUCT_ERROR = 2.0**-5  # Ample for factors that are cut to bfloat16.


def has_product_form(metric: str) -> bool:
    return metric not in _SUMS_OF_SIZES


def uses_centre(metric: str) -> bool:
    return has_product_form(metric) and metric != "inner_product"


def prepared(rows: Tensor, metric: str) -> Tensor:
    """The rows as `exact_scores_` and `lower_bounds` take them: of length 1 or 0, for cosine."""
    if metric != "cosine":
        return rows
    scaled = rows / power_of_two(rows).unsqueeze(-1)
    lengths = _sum_in_fixed_order_(scaled * scaled).sqrt()
    return scaled.div_(lengths.masked_fill_(lengths == 0, 1).unsqueeze(-1))


def exact_scores_(queries: Tensor, points: Tensor, metric: str) -> Tensor:
    """The score of each pair of rows. Its bits depend on those two rows alone.

    It overwrites `queries`, and holds one more tensor of their size.
    """
    if metric == "inner_product":
        return _inner_products_(queries, points).neg()
    if metric == "cosine":
        has_zero = (queries.abs().amax(-1) == 0) | (points.abs().amax(-1) == 0)
        scores = (_sum_in_fixed_order_(queries.sub_(points).square_()) / 2).clamp_(max=2)
        return scores.masked_fill_(has_zero & ~scores.isnan(), 1)
    sizes = queries.sub_(points).abs_()
    if metric == "chebyshev":
        return sizes.amax(-1)
    if metric == "manhattan":
        return _sum_in_fixed_order_(sizes).clone()
    scale = power_of_two(sizes)
    total = _sum_in_fixed_order_(sizes.div_(scale.unsqueeze(-1)).square_())
    return total.sqrt().mul_(scale) if metric == "euclidean" else (total * scale).mul_(scale)


def _inner_products_(queries: Tensor, points: Tensor) -> Tensor:
    """Terms may overflow where their sum does not. Such a pair is summed again, scaled down."""
    plain = _sum_in_fixed_order_(queries * points).clone()
    first, second = (power_of_two(rows).clamp_(min=1) for rows in (queries, points))
    terms = queries.div_(first.unsqueeze(-1)).mul_(points / second.unsqueeze(-1))
    scaled = (_sum_in_fixed_order_(terms) * first).mul_(second)
    return torch.where(plain.isfinite(), plain, scaled)


def _sum_in_fixed_order_(terms: Tensor) -> Tensor:
    """The order of `sum` depends on the tensor's shape, and so would on the tiling."""
    length = terms.shape[-1]
    while length > 1:
        half = length // 2
        terms[..., :half].add_(terms[..., length - half : length])
        length -= half
    return terms[..., 0]


def comes_last(rows: Tensor, metric: str) -> Tensor:
    """Whether all of a row's scores are infinity or NaN."""
    largest = rows.abs().amax(-1)
    return largest.isnan() if metric == "inner_product" else ~largest.isfinite()


def ties_with_all(queries: Tensor, metric: str) -> Tensor:
    """Whether a query has the same score with every point that is finite."""
    ties = comes_last(queries, metric)
    return ties | (queries == 0).all(-1) if metric in ("cosine", "inner_product") else ties


def middle_of(rows: Tensor) -> Tensor:
    """Medians of medians of a sample, which find the bulk of the rows even beside outliers."""
    count = 3 ** min(int(math.log(rows.shape[-2] + 0.5, 3)), 4)
    rows = rows[..., :: rows.shape[-2] // count, :][..., :count, :].nan_to_num(0.0, 0.0, 0.0)
    while rows.shape[-2] > 1:
        a, b, c = rows.chunk(3, -2)
        rows = a.minimum(b).maximum(a.maximum(b).minimum(c))
    return rows


def lower_bounds(
    queries: Tensor, points: Tensor, metric: str, centre: Tensor, out: Tensor
) -> Tensor:
    """For (batch, rows, dims) inputs, at most `as_bound(score)` of each pair, or NaN if in doubt.

    Any finite `centre` is correct. The bounds that `uses_centre` are tightest near it.
    """
    info, dims = torch.finfo(out.dtype), queries.shape[-1]
    # Any order of summing errs by less than dims * eps / 2 of the sum of the terms' sizes. Three
    # such sums make a bound; centring and the exact score's own rounding take the rest.
    error = 2 * (dims + 16) * info.eps
    if not has_product_form(metric):
        sizes = (queries.unsqueeze(-2) - points.unsqueeze(-3)).abs_()
        if metric == "chebyshev":
            return torch.amax(sizes, -1, out=out)
        return torch.sum(sizes, -1, out=out).clamp_(max=info.max).mul_(1 - error)
    if out.dtype == torch.float32 and not products.has_full_precision_products(out.device):
        error += _COARSEST_PRODUCT_ERROR
    underflow = info.tiny * 2**24

    def squared_norms(rows: Tensor) -> Tensor:
        norms = rows.square().sum(-1, keepdim=True)
        return norms.masked_fill_(norms > info.max / 16, torch.nan)

    # The extra columns make one product of the whole bound.
    if metric == "inner_product":
        lengths = [squared_norms(x).add_(underflow).sqrt_() for x in (queries, points)]
        left = torch.cat([queries, lengths[0].mul_(error)], -1).neg_()
        right = torch.cat([points, lengths[1]], -1)
    else:
        left, right = queries - centre, points - centre
        of_queries, of_points = (squared_norms(x).mul_(1 - error) for x in (left, right))
        if metric == "cosine":  # A row of zeros lies at 1 from a unit row, but its bound is 2.
            of_points.add_((points == 0).all(-1, keepdim=True), alpha=0.99)
        left = torch.cat([left.mul_(-2), of_queries - underflow, torch.ones_like(of_queries)], -1)
        right = torch.cat([right, torch.ones_like(of_points), of_points], -1)
    return products.inner_products(left, right, out, torch.empty_like(out))


def as_bound(scores: Tensor, metric: str) -> Tensor:
    """Scores in the terms of `lower_bounds`."""
    if metric == "euclidean":
        return scores * scores
    return scores * 2 if metric == "cosine" else scores


def derivative(own: Tensor, other: Tensor, metric: str) -> Tensor:
    """Of each pair's distance by `own`: 0 where there is none. It can itself be differentiated."""
    if metric == "inner_product":
        return other
    if metric == "cosine":
        (own, length), (other, _) = _direction(own), _direction(other)
        across = (own * other).sum(-1, keepdim=True) * own - other
        return across.masked_fill(length == 0, 0) / length.masked_fill(length == 0, 1)
    differences = own - other
    if metric == "euclidean":
        return _direction(differences)[0]
    if metric == "sqeuclidean":
        return 2 * differences
    if metric == "manhattan":
        return differences.sign()
    sizes = differences.abs()
    return differences.sign() * (sizes == sizes.amax(-1, keepdim=True))


def _direction(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of length 1, or of zeros, and the lengths that they had."""
    scale = rows.detach().abs().amax(-1, keepdim=True)
    is_zero = scale == 0
    scaled = (rows / scale.masked_fill(is_zero, 1)).masked_fill(is_zero, 0)
    length = scaled.square().sum(-1, keepdim=True).masked_fill(is_zero, 1).sqrt()
    return scaled / length, length * scale
