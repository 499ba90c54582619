"""The one form in which every attention call reaches a backend."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import Accumulator, Axis, Nest, Output, Tile, axes_of, device_of, layout
from torch_tiled.tiling.nest import Axes

Call = TypeVar("Call", bound="Attention")


class Gradients(NamedTuple):
    """That of the result, then room for those that are wanted, each in its input's shape."""

    out: Tensor
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    mask: Tensor | None


@dataclass(frozen=True)
class Attention:
    """Every tensor is (*outer, batch, heads, group, rows, columns), or broadcasts to that.

    The queries of a group share their keys and values. A row's log-sum-exp is kept in two parts,
    `peak + log(total)`, since beside a mask of -1e9 one float would lose the second.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seeds: Tensor | None  # Of dropout, one for each matrix of scores.
    dropout_p: float
    is_causal: bool
    scale: float
    out: Tensor
    peaks: Tensor
    totals: Tensor
    grads: Gradients | None = None

    @property
    def device(self) -> torch.device:
        return device_of(self.query)

    @property
    def has_additive_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype != torch.bool

    def simplified(self: Call) -> Call:
        """The same call with as few outer dimensions as the strides allow, and no expanded mask."""
        stop = self.out.dim() - 4
        named = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        fields = self.grads._asdict() if self.grads else {}
        grads = {name: each for name, each in fields.items() if each is not None}
        batch = self.out.shape[: stop + 1]
        tensors = [each.expand(*batch, -1, -1, -1) for each in (*named.values(), *grads.values())]
        views = iter(layout.coalesce(tensors, stop=stop))
        changes: dict[str, Any] = {name: next(views) for name in named}
        if self.mask is not None:
            changes["mask"] = layout.unexpanded(changes["mask"])
        if self.grads:
            sums = {n: next(views) if n == "out" else layout.unexpanded(next(views)) for n in grads}
            changes["grads"] = self.grads._replace(**sums)
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class Tangents(Attention):
    """A call whose tensors move, each by its `d_` twin. `grads` has room for their tangents."""

    d_query: Tensor
    d_key: Tensor
    d_value: Tensor
    d_mask: Tensor | None
    d_grad: Tensor | None  # Of `grads.out`.
    d_out: Tensor
    drifts: Tensor  # The tangent of each row's log-sum-exp.


class AttentionNest(Nest):
    """The loops of a call. `of_scores` has them in the order in which they are split."""

    def __init__(self, call: Attention, route: str, dtype: torch.dtype) -> None:
        self.call, self.dtype = call, dtype
        *outer, batch, heads, group, queries, _ = call.out.shape
        # Torch's CPU kernels give each thread whole matrices.
        threads = torch.get_num_threads() if call.device.type == "cpu" else 1
        self.outer = axes_of("outer", outer)
        self.batch = Axis("batch", batch, efficient=-(-threads // max(heads, 1)))
        self.heads = Axis("heads", heads, efficient=threads, granule=threads)
        self.group = Axis("group", group, efficient=-(-threads // max(batch * heads, 1)))
        self.queries = Axis("queries", queries, granule=32)
        self.keys = Axis("keys", call.key.shape[-2], granule=32)

        self.matrices = [*self.outer, self.batch, self.heads, self.group]
        self.of_scores = [*self.matrices, self.queries, self.keys]
        self.of_queries = [*self.matrices, self.queries, None]
        self.of_keys = [*self.matrices[:-1], None, self.keys, None]
        super().__init__(call.device, self.of_scores, route, dtype)

    def per_query(self, width: int) -> list[Axis | int]:
        """The shape of a temporary with a row for each query."""
        return [*self.matrices, self.queries, width]

    def per_key(self, width: int) -> list[Axis | int]:
        return [*self.matrices[:-1], 1, self.keys, width]


class MaskBias:
    """A tile of the mask as numbers to add to the scores, in the mask's own shape."""

    def __init__(self, nest: Nest, mask: Tensor, dtype: torch.dtype) -> None:
        is_boolean = mask.dtype == torch.bool
        self.input = nest.read(mask, mask.dtype if is_boolean else dtype)
        self.room = nest.temporary(self.input.tile_shape, dtype) if is_boolean else None

    def read(self, tile: Tile) -> Tensor:
        mask = tile.read(self.input)
        if self.room is None:
            return mask
        # 1 - 1/x maps 1 and 0 to 0 and -inf, several times as fast as `where`.
        ones_and_zeros = tile.temporary(self.room).copy_(mask.view(torch.uint8))
        return ones_and_zeros.reciprocal_().neg_().add_(1)


def causal_bias(room: Tensor, first_query: int, first_key: int) -> Tensor:
    """Fills a (queries, keys) matrix with -inf where the key comes after the query, else 0."""
    return room.fill_(-math.inf).triu_(first_query - first_key + 1)


class GradientSums:
    """Gradients that are sums over the steps of a job.

    The job's steps run along the axes that the first gradient lacks, so that it, and any like it,
    is complete when a tile ends. The others are added to in place.
    """

    def __init__(self, nest: AttentionNest, names: Iterable[str], loops: Sequence[Axis]) -> None:
        along: dict[str, Axes] = {"query": nest.of_queries, "mask": nest.of_scores}
        self.operands: dict[str, Output] = {}
        self.reduced: list[Axis] = []
        self.rounds_partial_sums = False
        for name in names:
            if (tensor := getattr(nest.call.grads, name)) is None:
                continue
            arguments = tensor, along.get(name, nest.of_keys), accumulation_dtype(tensor.dtype)
            operand = Output(*arguments)
            summed = [axis for axis in loops if axis.extent != 1 and axis not in operand.cuts]
            if not self.operands:
                self.reduced = summed
            if summed != self.reduced:
                operand = Accumulator(*arguments)
                self.rounds_partial_sums |= bool(summed) and operand.dtype != tensor.dtype
            self.operands[name] = operand
            nest.operands.append(operand)
            if any(axis and axis.extent != 1 and axis not in operand.cuts for axis in operand.axes):
                nest.allocates(operand)  # A step's part, once summed over broadcast dimensions.

    def start(self, tile: Tile, *, zeroes: bool = True) -> dict[str, Tensor]:
        return {
            name: tile.write(operand).zero_() if zeroes else tile.write(operand)
            for name, operand in self.operands.items()
            if not isinstance(operand, Accumulator)
        }

    def at(self, step: Tile, held: dict[str, Tensor]) -> dict[str, Tensor]:
        """Every sum so far, in a step of the tile whose `start` gave `held`."""
        return {n: held[n] if n in held else step.update(o) for n, o in self.operands.items()}
