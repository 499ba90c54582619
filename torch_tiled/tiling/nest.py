"""Builds a job an operand at a time."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_tiled.errors import NoTileFits
from torch_tiled.tiling import aliasing, layout
from torch_tiled.tiling.context import device_of, state
from torch_tiled.tiling.executor import run
from torch_tiled.tiling.job import PASS, Axis, Bound, Input, Job, Operand, Output, Temporary
from torch_tiled.tiling.results import allocate
from torch_tiled.tiling.tile import Tile

Axes = Sequence[Axis | None]
DType = torch.dtype | None  # None leaves it to a default.
Kind = TypeVar("Kind", bound=Operand)

_CACHED_BYTES = 2**21 - 1  # On the CPU a larger temporary leaves the cache, and faults its pages.
_SIDES = (32, 8, 2, 1)  # Of a tile with a halo. The longer, the smaller the halo's share.


class Reach(NamedTuple):
    """The part of a tensor's dimension that a stretch of an axis needs."""

    part: Callable[[int, int], slice]
    slope: float = 1  # The part is at most `slope * length + spread` long.
    spread: float = 0


Reaches = Mapping[Axis, Reach]


@dataclass(eq=False, slots=True)
class Window(Input):
    """An input whose tiles overlap, or lie elsewhere than the loops say."""

    reaches: Reaches = field(default_factory=dict)

    @property
    def entries_per_point(self) -> int:
        pairs = zip(self.cuts, self.tensor.shape, strict=True)
        ratios = [_ratio(a, self.reaches[a], n) for a, n in pairs if a and a in self.reaches]
        return math.ceil(math.prod(ratios))

    def index(self, box: Mapping[Axis, tuple[int, int]]) -> tuple[slice, ...]:
        parts = {axis: slice(*span) for axis, span in box.items()}
        parts |= {axis: reach.part(*box[axis]) for axis, reach in self.reaches.items()}
        return tuple(parts[axis] if axis else slice(None) for axis in self.cuts)


def _label() -> str:
    return state.taken_over.op if state.taken_over else "tiles"


def new(shape: Sequence[int], like: Tensor, dtype: DType = None) -> Tensor:
    """An uninitialized tensor on the device of `like`."""
    return allocate(_label(), shape, dtype or like.dtype, device_of(like))


def loops(shape: Sequence[int], whole: Collection[int] = ()) -> list[Axis | None]:
    """An axis for each dimension that can be cut."""
    return [None if d in whole or not n else Axis(f"dim{d}", n) for d, n in enumerate(shape)]


def with_halo(attempt: Callable[[int], None]) -> None:
    """Calls `attempt` with ever shorter least sides for its tiles, until they fit."""
    for side in _SIDES[:-1]:
        try:
            return attempt(side)
        except NoTileFits:
            continue
    attempt(_SIDES[-1])


class Nest:
    """Collects a job. By default a tensor runs along the last axes, as it would broadcast.

    `dtype` and `contiguous` are the defaults of its operands, and `dtype` also of its temporaries.
    A backend ends with `job`, and a rule of the patch with `run`.
    """

    def __init__(
        self,
        device: torch.device,
        axes: Axes,
        route: str = "portable",
        dtype: DType = None,
        contiguous: bool = False,
    ) -> None:
        self.device, self.axes, self.route = device, axes, route
        self.is_native = route != "portable"
        self._dtype, self._contiguous = dtype, contiguous
        self.operands: list[Operand] = []
        self.temporaries: list[Temporary] = []
        self._bounds: list[Bound] = []
        self.details: dict[str, Any] = {"native": self.is_native}  # Further fields of the job.

    def add(
        self, kind: type[Kind], tensor: Tensor, dtype: DType, axes: Axes, **options: Any
    ) -> Kind:
        """An operand of any kind, with that kind's own `options`."""
        axes = axes or self.axes
        options.setdefault("contiguous", self._contiguous)
        operand = kind(tensor, axes[len(axes) - tensor.dim() :], dtype or self._dtype, **options)
        self.operands.append(operand)
        return operand

    def read(self, tensor: Tensor, dtype: DType = None, axes: Axes = (), **options: Any) -> Input:
        return self.add(Input, tensor, dtype, axes, **options)

    def fill(self, tensor: Tensor, dtype: DType = None, axes: Axes = (), **options: Any) -> Output:
        """As `write`, for a result that its op has allocated, or has checked for overlaps."""
        return self.add(Output, tensor, dtype, axes, **options)

    def read_windows(
        self, tensor: Tensor, reaches: Reaches, dtype: DType = None, axes: Axes = ()
    ) -> Window:
        return self.add(Window, tensor, dtype, axes, reaches=reaches)

    def write(
        self, tensor: Tensor, dtype: DType = None, axes: Axes = (), may_overlap_itself: bool = False
    ) -> Output:
        """Declare the inputs first, since one may share memory with `tensor`."""
        operand = self.fill(tensor, dtype, axes)
        for source in self.operands:
            if not isinstance(source, Input) or not aliasing.overlap(source.tensor, tensor):
                continue
            if layout.is_same_view(source.tensor, tensor) and source.cuts == operand.cuts:
                operand.is_also_input = True
            elif not source.tensor.dim():  # As in `x.fill_(x[0])`.
                source.tensor = source.tensor.clone()
            elif not (layout.is_dense(source.tensor) and layout.is_dense(tensor)):
                source.tensor = source.tensor.clone()  # Torch cannot tell, and so allows it.
            else:
                aliasing.refuse_overlaps(_label(), tensor, [source.tensor])
        if not may_overlap_itself:
            aliasing.check_memory(_label(), tensor, [])
        return operand

    def update(self, tensor: Tensor, dtype: DType = None, axes: Axes = ()) -> Output:
        operand = self.write(tensor, dtype, axes)
        operand.is_also_input = True
        return operand

    def allocates(
        self,
        like: Operand,
        copies: int = 1,
        dtype: DType = None,
        *,
        times: int = 1,
        reaches: Reaches | None = None,
    ) -> None:
        """Declares temporaries with `times` the elements of an operand's tile or window."""
        if reaches:
            times *= math.ceil(math.prod(max(_ratio(a, r), 1) for a, r in reaches.items()))
        self.temporary([*like.tile_shape, times], dtype or like.working_dtype, copies)

    def temporary(
        self, shape: Sequence[Axis | int], dtype: DType = None, copies: int = 1
    ) -> Temporary:
        dtype = dtype or self._dtype
        assert dtype is not None
        self.temporaries.append(temporary := Temporary(shape, dtype, copies))
        return temporary

    def bound(self, name: str, axes: Sequence[Axis], most: int) -> None:
        self._bounds.append(Bound(name, axes, most))

    def job(self, kernel: Callable[[Tile], Any], **details: Any) -> Job:
        """`details` add to those of the nest, or replace them."""
        axes = [axis for axis in self.axes if axis]
        declared = self.operands, self.temporaries, self._bounds
        return Job(self.route, self.device, axes, kernel, *declared, **self.details | details)

    def run(
        self,
        kernel: Callable[[Tile], Any],
        *,
        walked: Sequence[Axis | None] = (),
        passes: int = 1,
        is_copied: bool = False,
        **options: Any,
    ) -> None:
        """`passes` is the time for an element, and the kernel itself walks the `walked` axes.

        `is_copied` says that the work is little more than a copy through the last temporaries.
        """
        shapes = (operand.tile_shape for operand in self.operands)
        uncut = [math.prod(n for n in shape if not isinstance(n, Axis)) for shape in shapes]
        cost = PASS * passes * max([1, *uncut])
        options.setdefault("native", self.device.type != "mps")
        if self.device.type == "cpu" and is_copied:
            options["preferred_scratch_bytes"] = _CACHED_BYTES * self.temporaries[-1].copies
        run(_label(), self.job(kernel, reduced=[*filter(None, walked)], cost=cost, **options))


def _ratio(axis: Axis, reach: Reach, length: float = math.inf) -> float:
    """The most elements of a window for each of a tile's, which is in the shortest tile."""
    least = min(axis.least, axis.extent)
    return min(reach.slope * least + reach.spread, length) / least


def start_of(tile: Tile, axis: Axis | None) -> int:
    return tile.start(axis) if axis else 0


def positions(tile: Tile, axis: Axis | None, like: Tensor, dim: int) -> Tensor:
    """The indices of a tile along an axis, as a tensor that runs along `dim` of `like`."""
    start = start_of(tile, axis)
    indices = torch.arange(start, start + like.shape[dim], device=like.device)
    return indices.view(-1, *[1] * (like.dim() - 1 - dim % like.dim()))
