"""Writes to a part. One node holds any number of them, and a block meets only its own."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.deferring.graph import boxes, views
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Leaf, Need, NewBlock, Node
from torch_tiled.deferring.graph.picks import Picks, pick
from torch_tiled.deferring.graph.pointwise import applied
from torch_tiled.deferring.graph.views import Affine, Geometry

_BAND, _MOST_BANDS = 16, 16  # A thin write is filed under each band of indices that it touches.


class Sliced(NamedTuple):
    """A write through a view, in which at most one dimension moves along each axis."""

    affine: Affine
    values: Node

    @property
    def bounds(self) -> Box:
        return self.affine.bounds(self.values.everything)

    def part_in(self, box: Box) -> Box | None:
        """The box of the view that lies in a box of the source."""
        part = list(self.values.everything)
        for axis, ((low, high), start) in enumerate(zip(box, self.affine.start, strict=True)):
            if dims := self.affine.drivers(axis):
                (first, stop), step = part[dims[0]], self.affine.steps[dims[0]][axis]
                part[dims[0]] = (
                    max(first, -((start - low) // step)),
                    min(stop, -((start - high) // step)),
                )
            elif not low <= start < high:
                return None
        return tuple(part) if all(first < stop for first, stop in part) else None


class Indexed(NamedTuple):
    """A write by indices. `values` has the shape of `Picked`."""

    picks: Picks
    values: Node
    accumulates: bool
    bounds: Box

    def apply(self, block: Tensor, box: Box) -> None:
        numbers, local = self.picks.within(box)
        others = self.picks.others(box)
        if self.values.values is not None:
            rows = self.values.values[(slice(None), *boxes.slices(others))]
            values = rows[numbers.to(block.device)]
        else:
            values = block.new_empty(len(numbers), *boxes.lengths(others))
            pick(self.values, Picks([0], numbers[None]), others, values, is_part=True)
        index = tuple(local.to(block.device))
        self.picks.in_front(block).index_put_(index, values, self.accumulates)


class _Log:
    """Writes in their order. It only grows, so each `Written` sees a start of it."""

    def __init__(self) -> None:
        self.writes: list[Sliced | Indexed] = []
        self._bands: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._wide: list[int] = []

    def add(self, write: Sliced | Indexed) -> None:
        bounds, number = write.bounds, len(self.writes)
        self.writes.append(write)
        axis = min(range(len(bounds)), key=lambda a: (bounds[a][1] - bounds[a][0], -bounds[a][1]))
        bands = range(bounds[axis][0] // _BAND, (bounds[axis][1] - 1) // _BAND + 1)
        for numbers in (
            [self._bands[axis][b] for b in bands] if len(bands) <= _MOST_BANDS else [self._wide]
        ):
            numbers.append(number)

    def near(self, box: Box, count: int) -> list[Sliced | Indexed]:
        numbers = set(self._wide)
        for axis, bands in list(self._bands.items()):
            for band in range(box[axis][0] // _BAND, (box[axis][1] - 1) // _BAND + 1):
                numbers.update(bands.get(band, ()))
        return [self.writes[number] for number in sorted(numbers) if number < count]


class Written(Node):
    _log: _Log

    def __init__(self, base: Node, writes: Sequence[Sliced | Indexed]) -> None:
        # A write of computed values starts a new log, as those may depend on the earlier writes.
        is_held = all(isinstance(each.values, Leaf) for each in writes)
        earlier, self._log = base, _Log()
        if isinstance(earlier, Written) and is_held and earlier.count == len(earlier._log.writes):
            base, self._log = earlier.base, earlier._log
        super().__init__(base.shape, base.dtype, base.device, earlier, *(w.values for w in writes))
        self.base: Node = base
        self.operands = base, *(each.values for each in writes)
        for write in writes:
            self._log.add(write)
        self.count: int = len(self._log.writes)

    @property
    def writes(self) -> list[Sliced | Indexed]:
        return self._log.writes[: self.count]

    @cached_property
    def formula(self) -> Node | None:
        """A comparison, if it is zero but for one entry in each row, as a loss's gradient is."""
        if len(self.shape) != 2 or not (found := sparse_entries(self)):
            return None
        (rows, columns), values = found
        if not rows.equal(torch.arange(self.shape[0], device="cpu")) or self.shape[1] > 2**24:
            return None
        # In floats, since Inductor's kernels load vectors of integers slowly.
        ramp = Leaf(torch.arange(self.shape[1], dtype=torch.float32, device=self.device))
        is_other = applied("ne.Tensor", Leaf(columns[:, None].float().to(self.device)), other=ramp)
        return applied("masked_fill.Scalar", Leaf(values[:, None]), mask=is_other, value=0)

    def _met_by(self, box: Box) -> tuple[bool, list[tuple[Sliced | Indexed, Box]]]:
        """Whether the box shows any of the base, and the writes that it shows, with their parts."""
        met: list[tuple[Sliced | Indexed, Box]] = []
        for write in reversed(self._log.near(box, self.count)):
            if isinstance(write, Indexed):
                met += [(write, box)] if len(write.picks.within(box)[0]) else []
            elif (part := write.part_in(box)) is not None:
                met.append((write, part))
                # A pass that sampled one element on a written diagonal would think all were free.
                if boxes.volume(part) == boxes.volume(box) > 1:
                    return False, met[::-1]
        return True, met[::-1]

    def needs(self, box: Box) -> list[Need]:
        shows_base, met = self._met_by(box)
        parts = [(write.values, part) for write, part in met if isinstance(write, Sliced)]
        return [(self.base, box)] * shows_base + parts

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        shows_base, met = self._met_by(box)
        if not met:
            return blocks[0]
        result = new(boxes.lengths(box), self.dtype)
        if shows_base:
            result.copy_(blocks.pop(0))
        for write, part in met:
            if isinstance(write, Indexed):
                write.apply(result, box)
            else:
                bounded = result[boxes.slices(write.affine.bounds(part), box)]
                write.affine.view(bounded, part).copy_(blocks.pop(0))
        return result


def at(start: Sequence[int], values: Node) -> Sliced:
    """A write of a box."""
    dims = range(len(start))
    steps = tuple(tuple(int(axis == dim) for axis in dims) for dim in dims)
    return Sliced(Affine(values.shape, tuple(start), steps), values)


def written(storage: Node, view: Geometry, values: Node) -> Node | None:
    """The storage after a write through a view, unless its elements are too tangled to find."""
    order = sorted(range(len(view.sizes)), key=lambda dim: -view.strides[dim])
    if math.prod(view.sizes) == math.prod(storage.shape):
        return views.permuted(values, order)
    for shape in _shapes_to_try(storage.shape, view):
        affine, _, overrun = views.fit(shape, view)
        if overrun is None and all(len(affine.drivers(axis)) < 2 for axis in range(len(shape))):
            parts = views.reshaped(values, affine.sizes)
            if isinstance(values, Leaf):
                parts = Leaf(values.values.view(affine.sizes))
                parts.own()
            return Written(views.reshaped(storage, shape), [Sliced(affine, parts)])
    return None


def _shapes_to_try(shape: Sequence[int], view: Geometry) -> list[Sequence[int]]:
    """The storage's own, and those with an axis for each of the view's strides."""
    total, shapes = math.prod(shape), [shape]
    strides = {stride for size, stride in zip(view.sizes, view.strides, strict=True) if size > 1}
    for others in views.contiguous_strides(shape), [1]:
        radices = sorted({total, *others, *(each for each in strides if not total % each)})[::-1]
        pairs = [*itertools.pairwise(radices)]
        if all(outer % inner == 0 for outer, inner in pairs):
            shapes.append([outer // inner for outer, inner in pairs])
    return shapes


def sparse_entries(node: Node) -> tuple[Tensor, Tensor] | None:
    """The indices and values of a node that is zero but for distinct single entries."""
    if isinstance(node, views.Strided) and math.prod(node.shape) == math.prod(node.source.shape):
        found, steps = sparse_entries(node.source), node.affine.steps
        drivers = [node.affine.drivers(axis) for axis in range(len(node.source.shape))]
        if found is None or any(sum(each) > 1 for each in steps) or max(map(len, drivers)) > 1:
            return None
        return torch.tensor(steps, device="cpu") @ found[0], found[1]
    if not isinstance(node, Written) or node.count != 1 or not isinstance(node.base, Leaf):
        return None
    (write,), base = node.writes, node.base.values
    if not isinstance(write, Indexed) or len(write.values.shape) != 1 or any(base.stride()):
        return None
    if not write.accumulates or write.values.values is None or base[(0,) * base.dim()]:
        return None
    return write.picks.indices, write.values.values
