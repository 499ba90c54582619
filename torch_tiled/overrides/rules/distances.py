"""torch.cdist. It is replaced whole, autograd included, as its backward has no op to guard."""

import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from torch import Tensor

from torch_tiled.backends.shared.distances import COMPUTE_MODES
from torch_tiled.errors import NoTileFits
from torch_tiled.ops import distances
from torch_tiled.tiling import Limits, device_of, inside_op, limits_for
from torch_tiled.tiling.call import Call

_MOST_ROWS_WITHOUT_PRODUCTS = 25  # Stock's rule for p=2, in its default mode.


def cdist(call: Call) -> Tensor:
    x1, x2, p, mode = call.inputs
    if mode not in (None, 0, 1, 2):
        raise RuntimeError(f"cdist: possible modes are 0, 1 and 2, but got {mode}.")
    if x1.dim() and x1.shape[-1] > limits_for(call.device).max_elements:
        raise NoTileFits("one of its points is too large")  # For the gradient, which comes later.
    return distances.cdist(x1, x2, p, COMPUTE_MODES[mode or 0])


def leaf(call: Call) -> Tensor:
    """`_cdist_forward`, which a traced program calls in the place of cdist."""
    with inside_op():
        return cdist(call)


def skips_products(arguments: Mapping[str, Any], limits: Limits) -> bool:
    mode, rows = arguments["compute_mode"], max(arguments[name].shape[-2] for name in ("x1", "x2"))
    return arguments["p"] != 2 or mode == 2 or (not mode and rows <= _MOST_ROWS_WITHOUT_PRODUCTS)


def builds_too_much(arguments: Mapping[str, Any], limits: Limits) -> bool:
    """Whether stock's temporaries, backward's included, break the limits or the budget."""
    x1, x2 = arguments["x1"], arguments["x2"]
    (rows, dims), columns, kind = x1.shape[-2:], x2.shape[-2], device_of(x1).type
    count = math.prod(map(max, zip_longest(x1.shape[-3::-1], x2.shape[-3::-1], fillvalue=1)))
    pairs, is_differentiated = count * rows * columns, x1.requires_grad or x2.requires_grad
    # Stock expands and copies both inputs, and for products pads them with two more columns.
    points = count * (rows + columns) * (dims + 2)
    if not skips_products(arguments, limits):
        # The products that it is made of have guards of their own, but those may be excluded.
        shapes = [(rows, dims + 2, columns), (rows, columns, dims), (columns, rows, dims)]
        for shape in shapes if is_differentiated else shapes[:1]:
            if shape[1] > limits.longest_inner(*shape, x1.dtype):
                return True
        largest, scratch = pairs, 3 * points + (3 if is_differentiated else 1) * pairs
    elif kind == "mps" or (is_differentiated and kind == "cuda"):
        largest, scratch = pairs * max(dims, 1), points + 2 * pairs * dims  # Every difference.
    else:
        largest, scratch = pairs, points + (pairs if is_differentiated else 0)
    largest = max(largest, count * max(rows, columns) * (dims + 2))
    return scratch * x1.itemsize > limits.budget or not limits.holds(largest, x1.itemsize)
