"""Products and distances: each element comes from a row of one operand and a row of another."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor

from torch_tiled.backends.cpu import products as cpu
from torch_tiled.backends.dtypes import accumulation_dtype, factor_dtype
from torch_tiled.backends.portable.products import add_product
from torch_tiled.deferring.graph import boxes, passes
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Leaf, Need, NewBlock, Node, cell_volume
from torch_tiled.deferring.graph.picks import Picks
from torch_tiled.deferring.graph.pointwise import applied
from torch_tiled.deferring.graph.schedule import Buffers, Schedule
from torch_tiled.deferring.thresholds import thread
from torch_tiled.ops import distances, products
from torch_tiled.tiling import UNLIMITED, inside_op, layout, limits_for
from torch_tiled.tiling.context import flagged, state

_LEAST_ROWS_OF_WHOLE_ROWS = 128  # Fewer would spend their time on packing the other operand.
_CELLS_IN_A_BAND = 4
_FEW_DIMS, _MOST_EXPONENT = 4, 40


def multiply(a: Tensor, b: Tensor, out: Tensor, *, accumulates: bool = False) -> Tensor:
    with inside_op():
        limits, is_flat = limits_for(out.device), sum(length > 1 for length in out.shape[:-2]) < 2
        is_free = not (limits.restricts_tensors or out.is_mps) and limits.max_inner == UNLIMITED
        if is_free and is_flat and a.shape[:-2] == b.shape[:-2] == out.shape[:-2]:
            count = math.prod(out.shape[:-2])  # A block is quicker with no plan.
            left, right, total = (each.view(count, *each.shape[-2:]) for each in (a, b, out))
            if out.is_cuda:
                add_product(left, right, total, is_first=not accumulates)
            if out.is_cuda or cpu.multiply_block(left, right, total, accumulates=accumulates):
                return out
        added, dtype = out if accumulates else None, None if a.dtype == out.dtype else out.dtype
        return products.multiply(passes.label(), a, b, added, out_dtype=dtype, out=out)


def _add(first: Node, second: Node) -> Node:
    return applied("add.Tensor", first, other=second)


class Pairs(Node):
    """`left` is (*batch, rows, inner), and `right` is (*batch, columns, inner)."""

    def __init__(self, left: Node, right: Node, batch: Sequence[int]) -> None:
        (rows, self.inner), columns = left.shape[-2:], right.shape[-2]
        super().__init__([*batch, rows, columns], left.dtype, left.device, left, right)
        self.left, self.right, self.cost = left, right, passes.product_cost(self.inner)
        self._settings = state.settings  # Under other limits a cell would be tiled otherwise.
        most, rows, columns = cell_volume(self.dtype, self.device), rows or 1, columns or 1
        # Whole rows suit a softmax. Otherwise a square reads least of the operands.
        side = boxes.power_of_two_below(math.isqrt(most))
        wide = columns if columns * min(_LEAST_ROWS_OF_WHOLE_ROWS, side) <= most else most // side
        tall = min(rows, boxes.power_of_two_below(most // wide))
        wide = min(columns, max(wide, boxes.power_of_two_below(most // tall)))
        # A cell takes whole rows of a computed operand if it can, or those would be redone.
        band = self._band_volume = _CELLS_IN_A_BAND * most
        longest = max(boxes.power_of_two_below(band // (self.inner or 1)), min(side, 64), 1)
        tall, wide = (
            min(n, longest) if each.values is None else n
            for n, each in [(tall, left), (wide, right)]
        )
        computed = max(tall * (left.values is None), wide * (right.values is None))
        self._inner_step = max(band // computed, 1) if computed else self.inner
        count = most // max(tall * wide, computed * min(self._inner_step, self.inner))
        self.cell = self._cell = [*boxes.sides_for(batch, count or 1), tall, wide]

    def _rows(self, box: Box, inner: tuple[int, int]) -> list[Need]:
        *batch, rows, columns = box
        pairs = (self.left, rows), (self.right, columns)
        return [(n, boxes.broadcast_from((*batch, span, inner), n.shape)) for n, span in pairs]

    def needs(self, box: Box) -> list[Need]:
        return self._rows(box, (0, self.inner))

    def cost_of(self, box: Box) -> float:
        *batch, rows, columns = boxes.lengths(box)
        return math.prod(batch) * (self.cost * rows * columns + 2 * self.inner * (rows + columns))

    def _laid_out(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        """Kernels round by their operands' layout, which for a computed block varies."""
        pairs = zip(blocks, (self.left, self.right), strict=True)
        return [block if isinstance(node, Leaf) else block.contiguous() for block, node in pairs]


class Product(Pairs):
    has_gradients = False  # Whether backward will ask for the gradients of both factors.

    def keep_what_it_would_redo(self) -> None:
        """Builds a deferred factor that each cell would compute again, unseen by any pass."""
        for operand, dim in (self.left, -1), (self.right, -2):
            is_wide = self.shape[dim] > _CELLS_IN_A_BAND * self._cell[dim]
            is_redone = is_wide and self.inner > self._inner_step
            if is_redone and thread.terms.may_keep and operand.values is None:
                passes.keep(operand)

    def needs(self, box: Box) -> list[Need]:
        return super().needs(box) if self.inner <= self._inner_step else []

    def cost_of(self, box: Box) -> float:
        return super().cost_of(box) * (1 if self.inner <= self._inner_step else 4)

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        with flagged("settings", self._settings):
            return self._multiply(box, blocks, new)

    def _multiply(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        if blocks:
            left, right = self._laid_out(blocks)
            return multiply(left, right.mT, new(boxes.lengths(box), self.dtype))
        dtype, buffers = factor_dtype(self.device, self.dtype), Buffers(self.device)
        total = new(boxes.lengths(box), accumulation_dtype(self.dtype)).zero_()
        sides = [
            boxes.volume(part) for node, part in self._rows(box, (0, 1)) if node.values is None
        ]
        step = boxes.power_of_two_below(self._band_volume // max(sides))
        for (inner,) in boxes.tiles(((0, self.inner),), [step]):
            left, right = self._laid_out(Schedule(self._rows(box, inner)).run(buffers))
            multiply(left.to(dtype), right.mT.to(dtype), total, accumulates=True)
            del left, right
        return total.to(self.dtype)

    def elements(self, coordinates: Sequence[Tensor]) -> Tensor | None:
        *batch, rows, columns = coordinates
        if self.left.values is None or self.right.values is None:
            return None
        left, right = (
            each.expand(*self.shape[:-2], -1, -1) for each in (self.left.values, self.right.values)
        )
        wide, step = accumulation_dtype(self.dtype), cell_volume(self.dtype, self.device)
        parts = zip(
            *(i.split(step // self.inner or 1) for i in (rows, columns, *batch)), strict=True
        )
        sums = [(left[(*b, i)].to(wide) * right[(*b, j)]).sum(-1) for i, j, *b in parts]
        return torch.cat(sums).to(self.dtype)


class Distances(Pairs):
    """A search may come from `knn`, which rounds otherwise, if it is the first to read them.

    Blocks then show the neighbours' distances as it found them, and no others below those.
    """

    is_read = False
    nearest: tuple[int, Tensor, Tensor] | None = None  # A dimension, distances and indices.

    def __init__(self, left: Node, right: Node, batch: Sequence[int], p: float, mode: str) -> None:
        super().__init__(left, right, batch)
        self.p, self._mode, self.cost = p, mode, self.cost + 4

    @cached_property
    def differences(self) -> list[Node]:
        """One node for each coordinate, if they are few and their squares stay in range."""
        sides = [each.values for each in (self.left, self.right) if each.values is not None]
        is_short = len(sides) == 2 and self.inner <= _FEW_DIMS and self.dtype.itemsize > 2
        if self.p != 2 or not is_short or self.device.type == "mps":
            return []
        if not all(
            x.abs().log2().masked_fill(x == 0, 0).abs().max() < _MOST_EXPONENT for x in sides
        ):
            return []
        pairs = zip(sides[0].split(1, -1), sides[1].mT.split(1, -2), strict=True)
        return [applied("sub.Tensor", Leaf(a), other=Leaf(b)) for a, b in pairs]

    @cached_property
    def formula(self) -> Node | None:
        squares = [applied("mul.Tensor", each, other=each) for each in self.differences]
        return applied("sqrt", reduce(_add, squares)) if squares else None

    def settle(self, dim: int, values: Tensor, indices: Tensor) -> None:
        self.nearest, self.is_read = (dim, values, indices), True

    @cached_property
    def _picks(self) -> Picks:
        assert self.nearest is not None
        dim, _, indices = self.nearest
        return Picks(range(len(self.shape)), layout.coordinates(indices, dim))

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        self.is_read, out = True, new(boxes.lengths(box), self.dtype)
        with inside_op(), flagged("settings", self._settings):
            left, right = self._laid_out(blocks)
            distances.measure.primitive.compute(
                passes.label(), left, right, self.p, self._mode, out=out
            )
        if self.nearest is None:
            return out
        dim, values, indices = self.nearest
        last = boxes.slices(boxes.replaced(box, dim, (values.shape[dim] - 1, values.shape[dim])))
        own = torch.arange(*box[dim], device=self.device).view(-1, *[1] * (len(box) - 1 - dim))
        above = values[last].nextafter(values.new_full((), math.inf))  # A lower index wins a tie.
        out.clamp_min_(above.where(own < indices[last], values[last]))
        numbers, local = (each.to(self.device) for each in self._picks.within(box))
        return out.index_put_(tuple(local), values.reshape(-1)[numbers])
