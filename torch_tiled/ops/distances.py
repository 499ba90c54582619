"""Pairwise distances with torch's signature, and their first and second derivatives."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import distances as cpu
from torch_tiled.backends.dtypes import HALF_TYPES
from torch_tiled.backends.gpu import distances as gpu
from torch_tiled.backends.portable import distances as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared import distances as shared
from torch_tiled.backends.shared.distances import AUTOMATIC, COMPUTE_MODES, Pairs, align_batches
from torch_tiled.ops import checks
from torch_tiled.ops.primitive import Operator, Primitive, Result, as_batch, or_zeros
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.streaming import Index, iter_matrices
from torch_tiled.ops.sums import autocast, write_zeros
from torch_tiled.tiling import device_of

_BACKWARD = "cdist_backward"


def _gradients(
    wanted: Sequence[bool], x1: Tensor, x2: Tensor, p: float, grad: Tensor, known: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Distance is symmetric, so the gradient of x2 is that of x1 with the roles swapped."""
    flipped = None if known is None else known.mT
    return (
        gradient(_BACKWARD, x1, x2, p, grad, known) if wanted[0] else None,
        gradient(_BACKWARD, x2, x1, p, grad.mT, flipped) if wanted[1] else None,
    )


def _curvatures(
    wanted: Sequence[bool], x1: Tensor, x2: Tensor, p: float, grad: Tensor, v1: Tensor, v2: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    return (
        _curvature(_BACKWARD, x1, x2, p, grad, v1, v2) if wanted[0] else None,
        _curvature(_BACKWARD, x2, x1, p, grad.mT, v2, v1) if wanted[1] else None,
    )


def _one_for_each_pair(op: str, x1: Tensor, x2: Tensor, *others: Any) -> Result:
    batch = checks.broadcast(op, x1.shape[:-2], x2.shape[:-2])
    return Result([*batch, x1.shape[-2], x2.shape[-2]], x1.dtype)


class _OfPairs(Primitive):
    """Its arguments are `op`, x1, x2 and p, and then either more tensors or the compute mode."""

    routes: Routes
    zero_if_p_in: Sequence[float] = ()

    def compute(self, op: str, x1: Tensor, x2: Tensor, p: float, *rest: Any, out: Tensor) -> None:
        if p in self.zero_if_p_in or x1.numel() == 0 or x2.numel() == 0:
            return write_zeros(op, out, x1)
        mode, tensors = (rest[0], ()) if isinstance(rest[0], str) else (AUTOMATIC, rest)
        x1, x2, *others = align_batches([x1, x2, *tensors], out)
        self.routes.run(op, device_of(x1), Pairs(x1, x2, p, mode), *others)


class _ForEachPair(_OfPairs):
    result = staticmethod(_one_for_each_pair)

    def vmap(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        return self.call(*as_batch(info, in_dims, arguments)), 0


class _LikeX1(_OfPairs):
    """Its result has the shape of x1, and so is summed where x1 is broadcast."""

    def result(self, op: str, x1: Tensor, *others: Any) -> Result:
        return Result(x1.shape, x1.dtype)

    def vmap(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        shape = [length for dim, length in enumerate(arguments[1].shape) if dim != in_dims[1]]
        return self.call(*as_batch(info, in_dims, arguments)).view(info.batch_size, *shape), 0


class _Distances(_ForEachPair):
    schema = "(str op, Tensor x1, Tensor x2, float p, str compute_mode) -> Tensor"
    takes_out = True
    routes = Routes(portable=portable.distances, cpu=cpu.distances, gpu=gpu.distances)

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op, x1, x2, ctx.p, mode = inputs
        # Rounded or unchecked distances would spoil the gradient, which then recomputes them.
        is_precise = output.dtype not in HALF_TYPES and mode != shared.UNCHECKED_PRODUCTS
        ctx.save_for_backward(x1, x2, output if is_precise and ctx.p not in (0, 1) else None)
        ctx.save_for_forward(x1, x2)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, known = ctx.saved_tensors
        known = None if known is None else known.detach()
        return None, *_gradients(ctx.needs_input_grad[1:3], x1, x2, ctx.p, grad, known), None, None

    def jvp(self, ctx: Any, _: None, v1: Tensor, v2: Tensor, *others: None) -> Tensor:
        return _slopes(ctx.op, *ctx.saved_tensors[:2], ctx.p, v1, v2)


class _DistanceGradient(_LikeX1):
    """The gradient of x1. `known` only saves work: derivatives go through x1 and x2 alone."""

    schema = "(str op, Tensor x1, Tensor x2, float p, Tensor grad, Tensor? known) -> Tensor"
    saved = "x1", "x2", "grad"
    routes = Routes(portable=portable.gradient, cpu=cpu.gradient, gpu=gpu.gradient)
    zero_if_p_in = (0,)

    def backward(self, ctx: Any, v1: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, grad = ctx.saved_tensors
        wanted, v2 = ctx.needs_input_grad, or_zeros(None, x2)
        of_grad = _slopes(_BACKWARD, x1, x2, ctx.p, v1, v2) if wanted[4] else None
        return None, *_curvatures(wanted[1:3], x1, x2, ctx.p, grad, v1, v2), None, of_grad, None

    def jvp(self, ctx: Any, *tangents: Any) -> Tensor:
        (x1, x2, grad), (_, v1, v2, _, change, _) = ctx.saved_tensors, tangents
        bend = _curvature(_BACKWARD, x1, x2, ctx.p, grad, v1, v2)
        return bend + gradient(_BACKWARD, x1, x2, ctx.p, change, None)


class _DistanceSlopes(_ForEachPair):
    """How fast the distances change when x1 moves along v1 and x2 along v2."""

    schema = "(str op, Tensor x1, Tensor x2, float p, Tensor v1, Tensor v2) -> Tensor"
    saved = "x1", "x2", "v1", "v2"
    routes = Routes(portable=portable.slopes)
    zero_if_p_in = (0,)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, v1, v2 = ctx.saved_tensors
        of_points = _curvatures(ctx.needs_input_grad[1:3], x1, x2, ctx.p, grad, v1, v2)
        of_directions = _gradients(ctx.needs_input_grad[4:6], x1, x2, ctx.p, grad, None)
        return None, *of_points, None, *of_directions


class _DistanceCurvature(_LikeX1):
    """How fast the gradient of x1 changes when x1 moves along v1 and x2 along v2."""

    schema = "(str op, Tensor x1, Tensor x2, float p, Tensor grad, Tensor v1, Tensor v2) -> Tensor"
    saved = "x1", "x2", "grad"
    routes = Routes(portable=portable.curvature)
    zero_if_p_in = 0, 1, math.inf

    def backward(self, ctx: Any, w1: Tensor) -> tuple[Tensor | None, ...]:
        """It is linear in the directions. `_curvature` bars the way to the other arguments."""
        x1, x2, grad = ctx.saved_tensors
        wanted, w2 = ctx.needs_input_grad[5:7], or_zeros(None, x2)
        return None, None, None, None, None, *_curvatures(wanted, x1, x2, ctx.p, grad, w1, w2)


class _NoThirdDerivative(torch.autograd.Function):
    """The identity. Autograd comes to it only if it needs a derivative that we lack."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError("cdist: derivatives beyond the second are not implemented.")


def _curvature(op: str, x1: Tensor, x2: Tensor, p: float, grad: Tensor, *moves: Tensor) -> Tensor:
    x1, x2, grad = (_NoThirdDerivative.apply(each) for each in (x1, x2, grad))
    return _unbarred_curvature(op, x1, x2, p, grad, *moves)


measure = Operator(_Distances)
gradient = Operator(_DistanceGradient)
_slopes = Operator(_DistanceSlopes)
_unbarred_curvature = Operator(_DistanceCurvature)


def _checked(
    op: str, x1: Tensor, x2: Tensor, p: Any, *, casts: bool
) -> tuple[Tensor, Tensor, float]:
    checks.point_sets(op, x1=x1, x2=x2)
    checks.same_device(op, x1=x1, x2=x2)
    p = checks.real_number(op, "p", p)
    if not p >= 0:
        raise RuntimeError(f"{op}: only supports non-negative p values, but got {p}.")
    if casts:
        x1, x2 = autocast(x1, torch.float32), autocast(x2, torch.float32)
    checks.same_dtype(op, x1=x1, x2=x2)
    return x1, x2, p


@replayed
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = AUTOMATIC,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.cdist` at any size, and accurate however the points are offset or clustered.

    For float32 and p >= 0.5 every distance is within 1e-5 relative, and identical rows give 0.
    Only `compute_mode="use_mm_for_euclid_dist"` waives that. `out` may be on another device, or a
    mapped file.
    """
    if compute_mode not in COMPUTE_MODES:
        raise ValueError(
            f"cdist: {compute_mode!r} is not a valid value for compute_mode. Use one of "
            f"{', '.join(COMPUTE_MODES)}."
        )
    x1, x2, p = _checked("cdist", x1, x2, p, casts=out is None)
    return measure("cdist", x1, x2, p, compute_mode, out=out)


def iter_cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Iterator[tuple[Index, Tensor]]:
    """Yields `(index, tile)` with `cdist(x1, x2, p)[index] == tile`, each element once.

    The caller owns each tile. Tiles hold whole rows if one row fits the limits.
    """
    x1, x2, p = _checked("iter_cdist", x1, x2, p, casts=True)
    shape = _one_for_each_pair("iter_cdist", x1, x2).shape
    x1, x2 = (points.expand(*shape[:-2], -1, -1) for points in (x1, x2))

    def compute(index: Index) -> Tensor:
        *batch, rows, columns = index
        return measure("cdist", x1[(*batch, rows)], x2[(*batch, columns)], p, AUTOMATIC)

    return iter_matrices("iter_cdist", shape, x1, compute)
