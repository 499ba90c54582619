"""The steps that give some blocks: what they need is found downwards, and computed upwards."""

import heapq
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.common.locks import fork_safe_lock
from torch_tiled.deferring.graph import boxes
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Need, Node
from torch_tiled.deferring.thresholds import thread

_LEAST_REUSED_BYTES = 2**17
_RECENT_SHARE = 4  # Recent cells may take a quarter of the budget.


class Buffers:
    """Memory that one block after another reuses. A buffer is free once no view of it is left."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._buffers = device, list[tuple[Tensor, int, int]]()

    def new(self, shape: Sequence[int], dtype: torch.dtype, *operands: Tensor) -> Tensor:
        needed, spare = math.prod(shape) * dtype.itemsize, None
        if self._device.type != "cpu" or needed < _LEAST_REUSED_BYTES:  # Allocators reuse those.
            return torch.empty(shape, dtype=dtype, device=self._device)
        for operand in operands:  # Working in place halves the traffic to the cache.
            if operand.dtype == dtype and operand.is_contiguous() and self._is_last_view(operand):
                return operand
        for place, (buffer, size, users) in enumerate(self._buffers):
            if internals.users_of_storage(buffer) == users:
                if needed <= size <= 4 * needed:
                    return buffer[:needed].view(dtype).view(shape)
                spare = place
        if spare is not None and needed > self._buffers[spare][1] > needed // 2:
            del self._buffers[spare]  # Blocks with halos differ a little in size.
        buffer = torch.empty(needed, dtype=torch.uint8, device="cpu")
        self._buffers.append((buffer, needed, internals.users_of_storage(buffer)))
        return buffer.view(dtype).view(shape)

    def _is_last_view(self, block: Tensor) -> bool:
        address, count = block.data_ptr(), internals.users_of_storage(block)
        return any(each.data_ptr() == address and count == n + 1 for each, _, n in self._buffers)


class _RecentCells:
    """So that a loop over the rows of a product computes each cell once."""

    def __init__(self) -> None:
        self._lock, self._bytes = fork_safe_lock(), 0
        self._cells: OrderedDict[tuple[int, Box], Tensor] = OrderedDict()
        self._nodes = weakref.WeakSet[Node]()

    def get(self, node: Node, cell: Box) -> Tensor | None:
        block = self._cells.get((node.number, cell))
        return None if block is None else block.detach()

    def add(self, node: Node, cell: Box, block: Tensor) -> None:
        with self._lock:
            if node not in self._nodes:
                self._nodes.add(node)
                weakref.finalize(node, self.forget, node.number)
            self._bytes += 0 if (node.number, cell) in self._cells else block.nbytes
            self._cells[node.number, cell] = block
            while self._cells and self._bytes > thread.terms.budget // _RECENT_SHARE:
                self._bytes -= self._cells.popitem(last=False)[1].nbytes

    def forget(self, number: int | None = None) -> None:
        """The cells of one node, or of all."""
        with self._lock:
            for key in [key for key in self._cells if number in (None, key[0])]:
                self._bytes -= self._cells.pop(key).nbytes


recent = _RecentCells()


class _Step:
    """One block of one node. Each of its `inputs` is a box of a step or of a leaf."""

    __slots__ = ("block", "box", "inputs", "kind", "node", "users")

    def __init__(self, node: Node, box: Box, kind: str = "op") -> None:
        self.node, self.box, self.kind, self.users = node, box, kind, 0
        self.inputs: list[Any] = []
        self.block: Tensor | None = None


class Schedule:
    """`is_summed` blocks are only terms of a sum, and so need not keep to the grids."""

    def __init__(
        self,
        needs: list[Need],
        *,
        is_summed: bool = False,
        is_small: bool = False,
        fuser: Callable[[Node], Node] | None = None,
    ) -> None:
        self._fuser = fuser
        self._steps: list[_Step] = []  # Each before those that it needs.
        self._uses_recent = is_small
        self.kept: list[Node] = []  # The nodes that it reads from memory.
        self._demands: dict[tuple[int, bool], tuple[Node, list[tuple[Box, list[Any], int]]]] = {}
        self._queue: list[tuple[int, bool]] = []
        self._results = self._demand(needs, is_summed)
        while self._queue:
            key = heapq.heappop(self._queue)
            self._meet(*self._demands.pop(key), is_summed=key[1])

    def _demand(self, needs: list[Need], is_summed: bool) -> list[Any]:
        inputs: list[Any] = list(needs)
        for place, (node, box) in enumerate(needs):
            if kept := node.kept:
                self.kept.append(node)
                inputs[place] = (node := kept), box
            elif self._fuser:
                node = self._fuser(node)
            if node.values is None:
                key = -node.number, is_summed and node.rounds and not node.is_drawn
                if key not in self._demands:
                    self._demands[key] = node, []
                    heapq.heappush(self._queue, key)
                self._demands[key][1].append((box, inputs, place))
        return inputs

    def _meet(self, node: Node, demands: list[tuple[Box, list[Any], int]], is_summed: bool) -> None:
        cell = None if is_summed else node.cell
        steps: list[_Step] = []
        for box, _, _ in demands:  # Boxes that overlap, as halos do, become one.
            if cell:
                box = boxes.on_grid(box, cell, node.shape)
            elif node.uncut:
                box = boxes.widened(box, node.uncut, node.shape)
            for step in steps:
                hull = boxes.hull(step.box, box)
                if hull == box or boxes.volume(hull) < boxes.volume(step.box) + boxes.volume(box):
                    step.box = hull
                    break
            else:
                steps.append(_Step(node, box))
        wanted: dict[_Step, Box] = {}
        for box, inputs, place in demands:
            step = next(s for s in steps if len(steps) == 1 or boxes.hull(s.box, box) == s.box)
            inputs[place] = step, box
            step.users += 1
            wanted[step] = boxes.hull(wanted[step], box) if step in wanted else box
        for step, box in wanted.items():
            self._steps.append(step)
            parts = [step]
            if cell and any(b - a > side for (a, b), side in zip(step.box, cell, strict=True)):
                cells = boxes.tiles(boxes.on_grid(box, cell, node.shape), cell)
                parts, step.kind, step.box = [_Step(node, each) for each in cells], "join", box
                step.inputs = [(each, boxes.intersection(each.box, box)) for each in parts]
                self._steps += parts
            for part in parts:
                part.users += part is not step
                if cell and self._uses_recent:
                    part.block = recent.get(node, part.box)
                if part.block is not None:
                    part.kind = "recent"
                elif cell and node.sums_windows:
                    part.kind = "apart"
                else:
                    is_term = is_summed or node.sums_windows
                    part.inputs = self._demand(node.needs(part.box), is_term)
                    part.kind = "cell" if cell else "op"

    def estimate(self, step_cost: float, cached_bytes: int) -> tuple[float, int, int]:
        """The time, the most bytes alive at once, and the bytes of the largest block."""
        time, alive, peak, largest = 0.0, 0, 0, 0
        users, sizes, waiting = {step: step.users for step in self._steps}, {}, []
        for step in reversed(self._steps):
            node = step.node
            count = boxes.volume(step.box) if step.kind == "join" else node.size_of(step.box)
            size = sizes[step] = count * node.dtype.itemsize
            if step.kind == "apart":
                apart = Schedule([(node, step.box)], is_summed=True)
                cost, inner, size = apart.estimate(step_cost, cached_bytes)
            else:
                cost = {"join": count, "recent": 0}.get(step.kind, -1)
                cost, inner = node.cost_of(step.box) if cost < 0 else cost, size
                cost += step_cost + 2 * count * (size > cached_bytes)
            time, peak, largest = time + cost, max(peak, alive + inner), max(largest, size)
            alive += sizes[step]
            waiting += [step] if count else []  # A view keeps its inputs alive.
            while waiting:
                for source, _ in waiting.pop().inputs:
                    if type(source) is _Step:
                        users[source] -= 1
                        if not users[source]:
                            alive -= sizes[source]
                            waiting += [] if sizes[source] else [source]
        return time, peak, largest

    def volumes(self) -> dict[Node, int]:
        """How much it computes of each node, the last node first."""
        found: dict[Node, int] = {}
        for step in self._steps:
            volume = 0 if step.kind == "join" else boxes.volume(step.box)
            found[step.node] = found.get(step.node, 0) + volume
            if step.kind == "apart":
                found |= Schedule([(step.node, step.box)], is_summed=True).volumes() | found
        return found

    def run(self, buffers: Buffers) -> list[Tensor]:
        new = buffers.new
        for step in reversed(self._steps):
            node, kind, blocks = step.node, step.kind, [_take(*each) for each in step.inputs]
            if kind == "join":
                step.block = new(boxes.lengths(step.box), node.dtype)
                for _, box in step.inputs:
                    step.block[boxes.slices(box, step.box)].copy_(blocks.pop(0))
            elif kind == "apart":
                (step.block,) = Schedule([(node, step.box)], is_summed=True).run(buffers)
            elif kind != "recent":
                step.block = node.compute(step.box, blocks, new)
            if self._uses_recent and kind in ("cell", "apart") and step.block is not None:
                recent.add(node, step.box, step.block.detach())
            del blocks
        return [_take(*each) for each in self._results]


def _take(source: Any, box: Box) -> Tensor:
    if type(source) is not _Step:
        return source.values[boxes.slices(box)] if box else source.values
    block: Any = source.block
    source.users -= 1
    if not source.users:
        source.block = None
    # Each holder has a view of its own, by which `Buffers` counts them.
    is_last_holder = box == source.box and not source.users
    return block if is_last_holder else block[boxes.slices(box, source.box) or ...]
