"""A pass walks a region in blocks, whose shape is chosen by the cost of computing them."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_tiled.deferring.graph import boxes, fusion
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Leaf, Need, NewBlock, Node, block_bytes, step_cost
from torch_tiled.deferring.graph.pointwise import SHORT_ROW
from torch_tiled.deferring.graph.schedule import Buffers, Schedule, recent
from torch_tiled.deferring.thresholds import thread
from torch_tiled.errors import ResultTooLargeError, is_too_big
from torch_tiled.tiling import allocate, devices, limits_for, pacing, statistics
from torch_tiled.tiling.context import state
from torch_tiled.tiling.progress import Progress

_ROW_COST = 40  # Of starting one row of a block, in passes over an element.
_MULTIPLY_ADDS_IN_A_PASS = 10
_ELEMENT_WORK = 1000  # A generous guess at an element's multiply-adds, for pacing a GPU.
_NEARLY_FREE, _LEAST_GAIN = 0.56, 0.97  # The share of its time that a pass keeps at a doubling.
# Where the smallest block breaks the budget, as a deep halo does, blocks may take this many times
# its memory. Or nearly all the work would be done on halos.
_OVER_THE_SMALLEST = 3
_WALKS_BEFORE_KEEPING, _SHARE_FOR_KEEPING = 4.5, 0.7


def label() -> str:
    return state.taken_over.op if state.taken_over else "deferred"


def has_room(nbytes: int, device: torch.device, share: float = 1) -> bool:
    """Whether a tensor takes no more than this share of what is free."""
    is_one_buffer = nbytes < devices.facts_for(device).max_buffer_bytes
    return is_one_buffer and nbytes <= share * devices.free_bytes(device)


@dataclass
class Pass:
    """Iterating over it gives each box of `region`, with the blocks that it `needs`."""

    region: Box
    needs: Callable[[Box], list[Need]]
    is_summed: bool = False  # The blocks are only terms of a sum, and may be rounded otherwise.
    uncut: Collection[int] = ()
    copies: int = 1  # How many tensors as large as a block the consumer allocates.
    effort: Callable[[Box], float] = boxes.volume  # The consumer's own time.
    is_wanted: Callable[[Box], bool] = lambda box: True
    is_part: bool = False  # Of a block of another pass, which has most of the budget.
    sides: list[int] = field(default_factory=list)  # Of a block. They are chosen if not given.

    def __post_init__(self) -> None:
        first = self._first = self.needs(self.region)[0][0]
        self._fuser: fusion.Fuser | None = None
        self._is_planned = False
        self._largest = 0  # The bytes of the largest tensor that even the smallest block needs.
        self._device, self._itemsize = first.device, max(first.dtype.itemsize, 4)
        # A small read, such as a row, is often followed by its neighbours.
        size = boxes.volume(self.region) * first.dtype.itemsize
        self._is_small = not self.is_part and size <= thread.terms.threshold

    def plan(self) -> fusion.Fuser | None:
        """Keeps what is computed too often, and decides whether blocks may be fused."""
        if not self._is_planned and boxes.volume(self.region):
            self._is_planned, is_free = True, not self.sides
            self.sides = self.sides or self.choose_sides()
            while not self.is_part and self._keeps_a_node():
                self.sides = self.choose_sides()
            if is_free and math.prod(self.sides) >= fusion.LEAST_BLOCK // SHORT_ROW:
                self._fuser = fusion.Fuser(boxes.volume(self.region) / math.prod(self._first.shape))
        return self._fuser

    def __iter__(self) -> Iterator[tuple[Box, list[Tensor]]]:
        if not (total := boxes.volume(self.region)):
            return
        if fuser := self.plan():
            self._schedule(self._sample(self.sides)[0])  # It finds the kernels.
            self.sides = self.choose_sides() if fuser.kernels else self.sides
        buffers, count = Buffers(self._device), 0
        with closing(Progress(label(), total, is_asked_for=not self.is_part)) as progress:
            if fuser and not all(each.calls for each in fuser.kernels):
                progress.announce("compiling")
            for tile in filter(self.is_wanted, boxes.tiles(self.region, self.sides)):
                pending = [tile]
                while pending:
                    box = pending.pop()
                    if (blocks := self._compute(box, buffers, pending)) is None:
                        buffers = Buffers(self._device)
                        devices.release_cache(self._device)
                        continue
                    yield box, blocks
                    blocks.clear()
                    count += 1
                    if not self.is_part:
                        progress.complete(boxes.volume(box))
        statistics.record(label(), "deferred", count, count > 1)

    def _schedule(self, box: Box) -> Schedule:
        needs, fuser = self.needs(box), self._fuser
        if fuser and self.is_summed:
            needs = [(fuser(node, is_term=True), part) for node, part in needs]
        is_off_grid = self.is_summed and self._first.has_windows
        return Schedule(needs, is_summed=is_off_grid, is_small=self._is_small, fuser=fuser)

    def _compute(self, box: Box, buffers: Buffers, pending: list[Box]) -> list[Tensor] | None:
        """If memory runs out, the box's halves become pending."""
        try:
            blocks = self._schedule(box).run(buffers)
        except RuntimeError as error:
            sides = [0 if d in self.uncut else n for d, n in enumerate(boxes.lengths(box))]
            if not is_too_big(error) or max(sides, default=0) < 2:
                raise
            pending += boxes.halves(box, sides.index(max(sides)))[::-1]
            return None
        if self._device.type != "cpu":
            count, limits = boxes.volume(box), limits_for(self._device)
            pacing.add_to_queue(self._device, limits, count * _ELEMENT_WORK, count * self._itemsize)
        return blocks

    def _keeps_a_node(self) -> bool:
        """Counts this pass's work on each node, and keeps the last that is computed too often."""
        is_stuck = self._largest >= devices.facts_for(self._device).max_buffer_bytes
        if not is_stuck and (self._is_small or not thread.terms.may_keep):
            return False
        sample, _ = self._sample(self.sides)
        share = boxes.volume(self.region) / boxes.volume(sample)
        volumes = [(n, size) for n, size in self._schedule(sample).volumes().items() if n.cost]
        walks = {n: share * size / math.prod(n.shape) for n, size in volumes if n.operands}
        if is_stuck:  # The halo of a deep network is too large, but that of half of it may not be.
            return len(walks) > 1 and keep([*walks][len(walks) // 2])
        for node, count in walks.items():
            is_read_again = node.holders or count > _WALKS_BEFORE_KEEPING
            if is_read_again and node.walks + count > _WALKS_BEFORE_KEEPING and keep(node):
                return True
        for node, count in walks.items():
            node.walks += count
        return False

    def _sample(self, sides: Sequence[int]) -> tuple[Box, int]:
        """A block in the middle, and the number of blocks."""
        count, box = 1, []
        for (start, stop), side in zip(self.region, sides, strict=True):
            parts = -(-(stop - start) // side)
            at = start + (parts - 1) // 2 * side
            count *= parts
            box.append((at, at + side))
        return tuple(box), count

    def _estimate(self, sides: Sequence[int]) -> tuple[float, int, int]:
        """The time of the whole pass, and the memory and largest tensor of one block."""
        (sample, count), cached = self._sample(sides), block_bytes(self._device)
        step, elements = step_cost(self._device), math.prod(sides)
        time, peak, largest = self._schedule(sample).estimate(step, cached)
        size = elements * self._itemsize
        rows = elements // next((n for n in reversed(sides) if n > 1), 1)
        time += 3 * step + self.effort(sample) + _ROW_COST * rows + elements * (largest > cached)
        parts_used = boxes.volume(self.region) / elements
        return time * (count + parts_used) / 2, peak + self.copies * size, max(largest, size)

    def choose_sides(self) -> list[int]:
        """Doubles the side that saves most time, for as long as the block fits."""
        self._largest = 0
        extents, limits = boxes.lengths(self.region), limits_for(self._device)
        room = min(thread.terms.budget, limits.budget) // (8 if self.is_part else 2)
        most_bytes = min(limits.max_bytes // 2, limits.max_elements * self._itemsize)
        if math.prod(extents) * self._itemsize <= min(block_bytes(self._device), room):
            _, peak, largest = self._estimate(extents)
            # A small read may need far larger blocks, as a diagonal needs its whole square.
            if peak <= room and largest <= min(most_bytes, 2 * block_bytes(self._device)):
                return extents
        sides = [length if dim in self.uncut else 1 for dim, length in enumerate(extents)]
        time, peak, largest = self._estimate(sides)
        self._largest = largest
        room, most_bytes = max(room, _OVER_THE_SMALLEST * peak), max(most_bytes, largest)
        growing = [dim for dim in reversed(range(len(sides))) if sides[dim] < extents[dim]]

        def grown(dim: int, times: int) -> tuple[float, float, list[int]]:
            """The gain for each doubling, which is infinite if the block does not fit."""
            wider = [*sides[:dim], min(times * sides[dim], extents[dim]), *sides[dim + 1 :]]
            found, peak, largest = self._estimate(wider)
            gain = (found / time) ** (1 / math.log2(wider[dim] / sides[dim]))
            return gain if peak <= room and largest <= most_bytes else math.inf, found, wider

        free = deque(growing)  # While a block takes the same time at any size, all sides grow.
        while free:
            gain, found, wider = grown(dim := free.popleft(), 4)
            if gain < _NEARLY_FREE:
                time, sides = found, wider
                free += [dim] * (sides[dim] < extents[dim])
        while options := {d: grown(d, 2) for d in growing if sides[d] < extents[d]}:
            growing = [dim for dim, option in options.items() if option[0] < math.inf]
            gain, found, wider = min(options.values(), key=lambda option: round(option[0], 3))
            if gain >= _LEAST_GAIN:
                break
            time, sides = found, wider
        return sides


def over(*nodes: Node, region: Box | None = None, **options: object) -> Pass:
    """A pass over the first node, with the others as they broadcast to it."""

    def needs(box: Box) -> list[Need]:
        return [(each, boxes.broadcast_from(box, each.shape)) for each in nodes]

    return Pass(region or nodes[0].everything, needs, **options)  # type: ignore[arg-type]


def fill(outs: Sequence[Tensor], nodes: Sequence[Node], **options: object) -> None:
    """Computes nodes of one shape, in one pass."""
    for box, blocks in over(*nodes, copies=0, **options):  # type: ignore[arg-type]
        for out in outs:
            out[boxes.slices(box)].copy_(blocks.pop(0))


def dense(node: Node) -> Tensor:
    """A new contiguous tensor."""
    out = allocate(label(), node.shape, node.dtype, node.device)
    fill([out], [node])
    return out


class _Pieces(Node):
    """Values that are held in several buffers."""

    def __init__(self, like: Node, pieces: dict[Box, Tensor]) -> None:
        super().__init__(like.shape, like.dtype, like.device)
        self._pieces = pieces

    def needs(self, box: Box) -> list[Need]:
        return []

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        result = new(boxes.lengths(box), self.dtype)
        _copy_overlaps({box: result}, self._pieces)
        return result


def _copy_overlaps(targets: dict[Box, Tensor], sources: dict[Box, Tensor]) -> None:
    for (box, target), (other, source) in itertools.product(targets.items(), sources.items()):
        part = boxes.intersection(box, other)
        if all(start < stop for start, stop in part):
            target[boxes.slices(part, box)].copy_(source[boxes.slices(part, other)])


def keep(node: Node) -> bool:
    """Builds the node if it takes a small enough share of the free memory, in pieces if it must."""
    if node.kept or node.nbytes > _SHARE_FOR_KEEPING * devices.free_bytes(node.device):
        return False
    recent.forget()  # Or they would add to the peak.
    most = (devices.facts_for(node.device).max_buffer_bytes - 1) // node.dtype.itemsize
    parts = boxes.tiles(node.everything, boxes.sides_for(node.shape, most))
    try:
        pieces = {
            box: allocate(label(), boxes.lengths(box), node.dtype, node.device) for box in parts
        }
    except ResultTooLargeError:
        return False
    walk = over(node, copies=0, uncut=node.uncut)
    walk.sides, node.walks = walk.choose_sides(), -math.inf  # So that this pass does not keep it.
    for box, (block,) in walk:
        _copy_overlaps(pieces, {box: block})
    for earlier in Schedule([(node, ((0, 1),) * len(node.shape))], is_summed=True).kept:
        if not earlier.holders:
            earlier.kept, earlier.walks = None, 0
    node.kept = Leaf(*pieces.values()) if len(pieces) == 1 else _Pieces(node, pieces)
    statistics.note_build(label(), "it is computed often", node.shape)
    return True


def product_cost(inner: int) -> float:
    return 1 + inner / _MULTIPLY_ADDS_IN_A_PASS
