"""What every node of the graph has, and the node that holds a tensor."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tiled.deferring.graph import boxes
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.thresholds import thread
from torch_tiled.tiling import layout, limits_for

Need = tuple["Node", Box]
# Gives a contiguous block of a shape and dtype. It may reuse any further argument that is dead.
NewBlock = Callable[..., Tensor]

_CELLS_IN_BUDGET = 16
_CACHED_BYTES = 2**21  # For each thread. A larger block leaves the CPU's cache between two ops.
# On a GPU, an op on a block must outlast Python's share of it.
_GPU_BLOCK_BYTES = {"mps": 2**26, "cuda": 2**29}
_STEP_COSTS = {"mps": 500_000, "cuda": 10_000_000}
_numbers = itertools.count()


def block_bytes(device: torch.device) -> int:
    """The size of a block that is quick to compute with, if the budget allows."""
    return _GPU_BLOCK_BYTES.get(device.type) or _CACHED_BYTES * torch.get_num_threads()


def step_cost(device: torch.device) -> int:
    """Python's share of one op, in the device's passes over an element."""
    return _STEP_COSTS.get(device.type, 100_000)


def cell_volume(dtype: torch.dtype, device: torch.device) -> int:
    limits = limits_for(device)
    most = min(thread.terms.budget // _CELLS_IN_BUDGET, block_bytes(device), limits.max_bytes // 8)
    most = min(most // max(dtype.itemsize, 4), limits.max_elements)
    return boxes.power_of_two_below(most)


class Node:
    """An op, its arguments and a shape. The values of its elements never change."""

    # The time for one element, in passes over a block that is in the cache. Views cost nothing.
    cost: float = 1
    # An op whose rounding depends on the block is computed on a fixed grid of such cells.
    cell: Sequence[int] | None = None
    uncut: Sequence[int] = ()  # The dimensions that it computes whole.
    # True for a convolution. Its input is computed off the grids, afresh for each of its own cells,
    # since a grid in every layer would widen each layer's halo to a whole cell.
    sums_windows = False
    is_drawn = False  # Its values are random, so even a sum needs its grid.
    values: Tensor | None = None  # Of a leaf.
    kept: "Node | None" = None  # The same values from memory, if it was worth building.
    walks = 0.0  # How many times it has been computed.
    holders = 0  # How many storages hold it, through which the user may read it again.

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *operands: "Node"
    ) -> None:
        self.shape, self.dtype, self.device, self.operands = tuple(shape), dtype, device, operands
        self.number = next(_numbers)  # Above that of every operand.
        self.has_windows: bool = self.sums_windows or any(each.has_windows for each in operands)
        # The copies that its longest chain keeps alive.
        leaves = [each.held_bytes for each in operands if isinstance(each, Leaf)]
        others = [each.held_bytes for each in operands if not isinstance(each, Leaf)]
        self.held_bytes: int = sum(leaves) + max(others, default=0)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def rounds(self) -> bool:
        """Whether its arithmetic does, as that of integers does not."""
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def everything(self) -> Box:
        return boxes.whole(self.shape)

    def needs(self, box: Box) -> list[Need]:
        raise NotImplementedError

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        """`blocks` are those of `needs`. Only `new` may say that one can be overwritten."""
        raise NotImplementedError

    @property
    def formula(self) -> "Node | None":
        """Nearly the same values from pointwise ops, which a compiled sum can take in."""
        return None

    def size_of(self, box: Box) -> int:
        """The elements that computing the block allocates. A view has none."""
        return boxes.volume(box) if self.cost else 0

    def cost_of(self, box: Box) -> float:
        return self.cost * self.size_of(box)

    def elements(self, coordinates: Sequence[Tensor]) -> Tensor | None:
        """Single elements, off the grids, if that is far cheaper than their blocks."""
        return None if self.values is None else self.values[tuple(coordinates)]


class Leaf(Node):
    """It borrows its tensor until `own` is called."""

    values: Tensor

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype, tensor.device)
        self.values, self.held_bytes = tensor, layout.distinct_bytes(tensor)

    def own(self) -> None:
        self.values = layout.unexpanded(self.values).clone().expand(self.shape)


def constant(
    shape: Sequence[int], value: complex, dtype: torch.dtype, device: torch.device
) -> Leaf:
    return Leaf(torch.full((), value, dtype=dtype, device=device).expand(tuple(shape)))
