"""Ops that need whole slices of their operands, and are otherwise pointwise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tiled.deferring.graph import boxes
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Need, NewBlock, Node, cell_volume

# For each dimension of an operand, the dimension of the result that it runs along. With None, and
# where it has length 1, every block needs all of it.
Along = Sequence[int | None]


class Slicewise(Node):
    """`function` takes a block of each operand. If it rounds, its blocks lie on a grid."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        operands: Sequence[tuple[Node, Along]],
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        rounds: bool = True,
        cost: float = 10,
    ) -> None:
        super().__init__(shape, dtype, operands[0][0].device, *(node for node, _ in operands))
        self.function, self._along, self.cost = function, [each for _, each in operands], cost
        followed = {dim for along in self._along for dim in along}
        self.uncut = [dim for dim in range(len(shape)) if dim not in followed]
        if rounds and self.rounds:
            one = boxes.widened(((0, 1),) * len(shape), self.uncut, shape)
            growth = max(boxes.volume(box) for _, box in self.needs(one)) // (
                boxes.volume(one) or 1
            )
            most = max(cell_volume(dtype, self.device) // max(growth, 1), 1)
            self.cell = boxes.sides_for(shape, most, self.uncut) or None

    def needs(self, box: Box) -> list[Need]:
        def part(node: Node, along: Along) -> Box:
            pairs = zip(along, node.shape, strict=True)
            return tuple([(0, n) if dim is None or n == 1 else box[dim] for dim, n in pairs])

        return [(node, part(node, a)) for node, a in zip(self.operands, self._along, strict=True)]

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        return self.function(*blocks).expand(boxes.lengths(box))


class Rowwise(Node):
    """One of torch's kernels that takes whole rows, and can write its result over an operand."""

    cost = 5

    def __init__(self, into: Callable[..., Tensor], *operands: Node) -> None:
        """`into` takes a block of each operand, and `out`."""
        first = operands[0]
        super().__init__(first.shape, first.dtype, first.device, *operands)
        self._into, self.uncut = into, [len(first.shape) - 1]

    def needs(self, box: Box) -> list[Need]:
        return [(each, box) for each in self.operands]

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        return self._into(*blocks, out=new(boxes.lengths(box), self.dtype, blocks[0]))


class Softmax(Rowwise):
    """It has a class of its own, by which attention is recognized."""


class Drawn(Node):
    """Random values. Each cell has a seed of its own, so every pass sees the same."""

    is_drawn, cost = True, 30

    def __init__(self, draw: Callable[..., Tensor], seed: int, like: Node, *operands: Node) -> None:
        """`draw` takes a block to fill, a generator, and a block of each operand."""
        super().__init__(like.shape, like.dtype, like.device, *operands)
        self._draw, self._seed = draw, seed
        self.cell: list[int] = boxes.sides_for(
            self.shape, cell_volume(self.dtype, self.device) // 4
        )

    def needs(self, box: Box) -> list[Need]:
        return [(each, boxes.broadcast_from(box, each.shape)) for each in self.operands]

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        number = 0
        for (start, _), side, length in zip(box, self.cell, self.shape, strict=True):
            number = number * -(-length // side) + start // side
        generator = torch.Generator(self.device).manual_seed(self._seed + number)
        return self._draw(new(boxes.lengths(box), self.dtype), generator, *blocks)
