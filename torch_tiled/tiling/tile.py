"""What a kernel sees: one box of a job's loop nest, and its operands' parts in that box."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_tiled import _C
from torch_tiled.tiling.job import Axis, Input, Output, Temporary
from torch_tiled.tiling.staging import Stage, Workspace

Box = Mapping[Axis, tuple[int, int]]  # Start and stop along each axis.


def volume(box: Box) -> int:
    return math.prod([stop - start for start, stop in box.values()])


def split(box: Box, axes: Sequence[Axis], lengths: Mapping[Axis, int]) -> Iterator[Box]:
    """The parts of `box` when it is cut along `axes`."""
    if all(0 < box[axis][1] - box[axis][0] <= lengths[axis] for axis in axes):
        yield box
        return
    for spans in _C.TileWalk([box[axis] for axis in axes], [lengths[axis] for axis in axes]):
        yield {**box, **dict(zip(axes, spans, strict=True))}


class Tile:
    """A tensor that it returns is valid until the next tile or step asks for the same operand."""

    def __init__(self, workspace: Workspace, box: Box, is_first: bool = True) -> None:
        self.is_first = is_first  # Among the steps of its tile.
        self._workspace = workspace
        self._box = box
        self._unstored: list[tuple[Output, Stage]] = []

    def span(self, axis: Axis) -> slice:
        return slice(self.start(axis), self.start(axis) + self.length(axis))

    def start(self, axis: Axis) -> int:
        return axis.origin + self._box[axis][0]

    def length(self, axis: Axis) -> int:
        start, stop = self._box[axis]
        return stop - start

    def steps(self) -> Iterator["Tile"]:
        """The parts of this tile along the job's reduced axes. It may be walked repeatedly."""
        workspace = self._workspace
        for number, box in enumerate(split(self._box, workspace.job.reduced, workspace.lengths)):
            step = Tile(workspace, box, is_first=number == 0)
            yield step
            step.finish()
            workspace.after_step(box)

    def read(self, operand: Input) -> Tensor:
        """The operand's values here, on the job's device. The kernel must not change them."""
        index, loaded = operand.index(self._box), self._workspace.loaded
        if operand in loaded and loaded[operand][0] == index:
            return loaded[operand][1]
        loaded.pop(operand, None)
        values = operand.tensor[index]
        if stage := self._workspace.stage(values, operand):
            stage.load()
            values = stage.tensor
        loaded[operand] = index, values
        return values

    def write(self, operand: Output) -> Tensor:
        """Uninitialized room for the operand's values here, stored when this tile or step ends."""
        return self._open(operand, load=False)

    def update(self, operand: Output) -> Tensor:
        """Like `write`, but it holds what earlier tiles left there."""
        return self._open(operand, load=True)

    def tensors(self, *operands: Input | Output | None) -> list[Any]:
        """`read` for each input and `write` for each output. An absent operand gives None."""
        return [self.read(o) if isinstance(o, Input) else o and self.write(o) for o in operands]

    def temporary(self, temporary: Temporary) -> Tensor:
        """An uninitialized contiguous tensor, reused from tile to tile."""
        shape = [self.length(n) if isinstance(n, Axis) else n for n in temporary.shape]
        return self._workspace.lend(temporary, shape, temporary.dtype)

    def finish(self) -> None:
        for operand, stage in self._unstored:
            self._workspace.is_overwriting_input = operand.is_also_input
            stage.store()
        self._workspace.is_overwriting_input = False
        self._unstored.clear()

    def _open(self, operand: Output, *, load: bool) -> Tensor:
        view = operand.tensor[operand.index(self._box)]
        stage = self._workspace.stage(view, operand)
        if stage is None:
            return view
        if load:
            stage.load()
        self._unstored.append((operand, stage))
        return stage.tensor
