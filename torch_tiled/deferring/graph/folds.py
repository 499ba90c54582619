"""Reductions over blocks, by the reducers that the patch uses for tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared import reducers
from torch_tiled.backends.shared.reducers import Reducer, State
from torch_tiled.deferring.graph import boxes, fusion, passes, views
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.kernels import Kernel
from torch_tiled.deferring.graph.node import Need, NewBlock, Node, cell_volume, step_cost
from torch_tiled.deferring.graph.passes import Pass
from torch_tiled.deferring.graph.pointwise import SHORT_ROW, Pointwise
from torch_tiled.tiling import allocate

_STATE_COST = 30  # Of merging one element of a state.
_STEPS_OF_A_CALL = 20  # Calling a compiled kernel takes as long as this many plain ops.
_COPIES_OF_A_CHECK = 4  # A kernel needs no memory, but its first block also runs op by op.


@dataclass
class Folding:
    """One reduction. `outs` keep `dims`, and hold the pass's region in the other dimensions."""

    reducer: Reducer
    source: Node
    dims: Sequence[int]
    outs: Sequence[Tensor]
    # States merge in pairs of equal weight, so that a sum's error grows with the log of its length.
    _stacks: dict[Box, list[tuple[int, State]]] = field(default_factory=dict, init=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.reducer.dtype or accumulation_dtype(self.source.dtype)

    def add(self, state: State, box: Box, region: Box) -> None:
        kept = tuple(region[dim] if dim in self.dims else span for dim, span in enumerate(box))
        stack, weight = self._stacks.setdefault(kept, []), 1
        is_last = all(box[dim][1] == region[dim][1] for dim in self.dims)
        while stack and (is_last or stack[-1][0] <= weight):
            earlier, held = stack.pop()
            state, weight = self.reducer.merge(held, state), earlier + weight
        stack.append((weight, state))
        if is_last:
            del self._stacks[kept]
            index = [*boxes.slices(kept, region)]
            for dim in self.dims:
                index[dim] = slice(None)
            for out, values in zip(self.outs, self.reducer.finish(*state), strict=True):
                out[tuple(index)].copy_(values)

    def has_coordinates(self) -> bool:
        """Whether it keeps a short last dimension, which would make a slow innermost loop."""
        shape = self.source.shape
        is_pointwise = isinstance(views.identity_of(self.source)[0], Pointwise)
        return is_pointwise and len(shape) - 1 not in self.dims and 1 < shape[-1] <= SHORT_ROW

    def by_coordinates(self) -> list["Folding"]:
        return [
            Folding(self.reducer, column, self.dims, [out[..., k : k + 1] for out in self.outs])
            for k, column in enumerate(views.columns(self.source))
        ]


def fold(foldings: Sequence[Folding], **options: Any) -> list[int]:
    """Runs reductions of nodes of one shape in one pass. Returns the sides of its blocks."""
    if "region" not in options and all(each.has_coordinates() for each in foldings):
        foldings = [part for each in foldings for part in each.by_coordinates()]
    copies = max(each.reducer.copies for each in foldings)

    def effort(box: Box) -> float:
        states = [boxes.widened(box, each.dims, [1] * len(box)) for each in foldings]
        return sum((1 + copies) * boxes.volume(box) + _STATE_COST * boxes.volume(s) for s in states)

    walk = passes.over(*(f.source for f in foldings), copies=1 + copies, effort=effort, **options)
    kernel = None if walk.is_part else _take_into_kernel(foldings, walk)
    for box, blocks in walk:
        found = iter(fusion.run(kernel, box, blocks) if kernel else blocks)
        for each in foldings:
            if kernel:
                state = tuple(next(found) for _ in range(1 + (each.reducer.kind == "softmax")))
            else:
                state = each.reducer.part([start for start, _ in box], next(found).to(each.dtype))
            each.add(state, box, walk.region)
    return walk.sides


def sums(terms: Sequence[tuple[Node, Sequence[int]]]) -> list[Tensor]:
    """Those of nodes of one shape along the given dimensions, which they keep, from one pass."""
    foldings = []
    for node, dims in terms:
        shape = [1 if dim in dims else length for dim, length in enumerate(node.shape)]
        out = allocate(passes.label(), shape, accumulation_dtype(node.dtype), node.device)
        reduced = reducers.Reduced("sum", {}, node.shape, node.dtype, [*dims], [out.dtype])
        foldings.append(Folding(reducers.add_up(reduced), node, dims, [out]))
    fold(foldings, is_summed=True)
    return [each.outs[0] for each in foldings]


def _take_into_kernel(foldings: Sequence[Folding], walk: Pass) -> Kernel | None:
    """If one kernel can give all the states, the pass then gives that kernel's operands."""
    sources, fuser = [each.source for each in foldings], walk.plan()
    if not (fuser and fuser.pays_for(sources[0]) and all(f.reducer.kind for f in foldings)):
        return None
    program = fusion.Program(sources, are_terms=walk.is_summed)
    reductions = [fusion.Reduction(f.reducer.kind, tuple(f.dims), f.dtype) for f in foldings]
    if kernel := program.kernel(reductions):
        walk.needs, walk.is_summed, fuser.kernels = program.needs, False, [kernel]
        call_cost = _STEPS_OF_A_CALL * step_cost(sources[0].device)
        walk.copies, walk.effort = _COPIES_OF_A_CHECK, lambda box: call_cost + boxes.volume(box)
    return kernel


class Folded(Node):
    """One result of a reduction whose slices are too long to hold, with their dimensions kept."""

    def __init__(
        self,
        reducer: Reducer,
        source: Node,
        dims: Sequence[int],
        shape: Sequence[int],
        dtypes: Sequence[torch.dtype],
        place: int,
    ) -> None:
        super().__init__(shape, dtypes[place], source.device, source)
        self._reducer, self.uncut, self._dtypes, self._place = reducer, dims, dtypes, place
        self._source, self.cost = source, source.nbytes / self.nbytes * 5
        self.cell = boxes.sides_for(shape, cell_volume(self.dtype, self.device) // 4 or 1, dims)
        self._sides: dict[tuple[int, ...], list[int]] = {}  # They fix the order of a cell's sums.

    def needs(self, box: Box) -> list[Need]:
        return []

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        region, shape = boxes.widened(box, self.uncut, self._source.shape), boxes.lengths(box)
        outs = [new(shape, dtype) for dtype in self._dtypes]
        folding = Folding(self._reducer, self._source, self.uncut, outs)
        sides = self._sides.get(tuple(shape), [])
        self._sides[tuple(shape)] = fold([folding], region=region, is_part=True, sides=sides)
        return outs[self._place]
