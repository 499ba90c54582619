"""How a backend describes its work: loops, the tensors along them, and a kernel for one tile."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNLIMITED = 2**63 - 1
PASS = 100  # The `Job.cost` of a pass over memory, as one elementwise op of torch makes.
SORT = 20 * PASS  # About a pass for each halving of a row of a million.


@dataclass(eq=False, slots=True)
class Axis:
    """One loop of a job. A tile's length along it lies in [least, most]."""

    name: str
    extent: int
    _: KW_ONLY
    least: int = 1  # UNLIMITED keeps the axis whole.
    efficient: int = 1  # Later axes are split before this one gets any shorter.
    most: int = UNLIMITED
    granule: int = 1  # Tiles are multiples of this where that fits; a wish, not a promise.
    origin: int = 0  # Where it starts in the whole call, when only a sample of that is run.


def axes_of(name: str, shape: Sequence[int]) -> list[Axis]:
    """One axis for each dimension of `shape`."""
    if len(shape) == 1:
        return [Axis(name, shape[0])]
    return [Axis(f"{name}{dim}", extent) for dim, extent in enumerate(shape)]


class Packing(NamedTuple):
    """How a flat tensor runs along an axis whose points are not its entries, as packed data does.

    Point i stands for `items` items from `first + i * items`, and one entry holds `per_entry`
    items. The tensor starts with the entry that the axis's first point needs, and may end early.
    """

    items: int
    per_entry: int = 1
    first: int = 0

    def entries(self, axis: Axis, start: int, stop: int) -> slice:
        """Those that the points from `start` to `stop` need."""
        lead = (self.first + axis.origin * self.items) % self.per_entry
        begin, end = lead + start * self.items, lead + stop * self.items
        return slice(begin // self.per_entry, -(-end // self.per_entry))

    @property
    def most_entries(self) -> int:
        """That one point needs."""
        lead = self.per_entry - math.gcd(self.items, self.per_entry, self.first)
        return -(-(lead + self.items) // self.per_entry)


@dataclass(eq=False, slots=True)
class Operand:
    """A tensor, on any device, with the axis that each of its dimensions runs along.

    A dimension whose axis is None is never cut, and one of length 1 is broadcast.
    """

    tensor: Tensor
    axes: Sequence[Axis | None]
    dtype: torch.dtype | None = None  # What the kernel works in, if not the tensor's own.
    _: KW_ONLY
    contiguous: bool = False  # The kernel cannot take strides.
    packing: Packing | None = None  # Of a flat tensor, unless it has one entry for each point.
    cuts: list[Axis | None] = field(init=False)  # `axes`, with None where it is broadcast.

    def __post_init__(self) -> None:
        pairs = zip(self.axes, self.tensor.shape, strict=True)
        self.cuts = [None if length == 1 else axis for axis, length in pairs]

    @property
    def working_dtype(self) -> torch.dtype:
        return self.dtype or self.tensor.dtype

    @property
    def tile_shape(self) -> list[Axis | int]:
        """As a `Temporary` takes it."""
        return [axis or n for axis, n in zip(self.cuts, self.tensor.shape, strict=True)]

    @property
    def entries_per_point(self) -> int:
        """The most elements that a tile has for each point of its axes."""
        return self.packing.most_entries if self.packing else 1

    def index(self, box: Mapping[Axis, tuple[int, int]]) -> tuple[slice, ...]:
        """The tensor's part between each axis's start and stop in `box`."""
        if self.packing and (axis := self.cuts[0]) and axis in box:
            return (self.packing.entries(axis, *box[axis]),)
        return tuple([slice(*box[a]) if a and a in box else slice(None) for a in self.cuts])


class Input(Operand):
    """Read with `Tile.read`."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Output(Operand):
    """Filled through `Tile.write`. Writing a tile again must be harmless, for the retry."""

    _: KW_ONLY
    is_also_input: bool = False  # In-place ops: the tensor changes only once a tile is complete.


class Accumulator(Output):
    """Starts at zero, and many tiles add to it through `Tile.update`."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Temporary:
    """Memory that the kernel needs: `Tile.temporary` lends it, or the kernel allocates it."""

    shape: Sequence[Axis | int]
    dtype: torch.dtype
    copies: int = 1  # How many are alive at once.


@dataclass(eq=False, slots=True)
class Bound:
    """A cap on the product of a tile's lengths along some axes."""

    name: str
    axes: Sequence[Axis]
    most: int


@dataclass(eq=False, slots=True)
class Job:
    route: str
    device: torch.device
    axes: Sequence[Axis]  # In the order in which they are split.
    kernel: Callable[[Any], Any]  # It takes a `Tile`.
    operands: Sequence[Operand]
    temporaries: Sequence[Temporary] = ()
    bounds: Sequence[Bound] = ()
    reduced: Sequence[Axis] = ()  # Those of `axes` that the kernel walks, with `Tile.steps`.
    passes: int = 1  # How often it walks them, for the progress bar.
    untimed: Sequence[Axis] = ()  # Axes whose length adds no time, as a histogram's bins.
    # The time for one point of the nest, in multiply-adds of a matrix product. It keeps tiles
    # short enough for Ctrl-C and the GPU's watchdog.
    cost: int = 1
    native: bool = False  # The kernel indexes with 64 bits, so any view suits it.
    fixed_scratch_bytes: int = 0  # What the kernel needs whatever the tile.
    preferred_scratch_bytes: int | None = None  # If more would gain nothing.
    preparatory: bool = False  # A first pass, which `explain` skips.
    planned: Any = field(default=None, init=False, repr=False)  # The planner's last answer.
