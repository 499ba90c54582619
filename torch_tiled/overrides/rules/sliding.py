"""The geometry of pooling and convolution, whose tiles overlap by a halo.

The fine side is the input of a pooling or a plain convolution, and the output of a transposed one.
A window of it that starts at a multiple of the stride gives, under the op's own padding, a stretch
of the coarse side. Only the stretch's ends see padding that the whole does not, and they are cut.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_tiled.overrides.rules.nest import Reach
from torch_tiled.tiling import Axis, Tile


@dataclass(frozen=True)
class Slide:
    """One spatial dimension."""

    fine: int
    coarse: int
    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool = False

    @property
    def width(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def coarse_length(self, fine: int) -> int:
        rounding = self.ceil_mode * (self.stride - 1)
        length = (fine + 2 * self.padding - self.width + rounding) // self.stride + 1
        return length - (self.ceil_mode and (length - 1) * self.stride >= fine + self.padding)

    def windows(self, start: int, stop: int, *, of_fine: bool) -> tuple[slice, slice]:
        """The fine and the coarse window from which a stretch of one side is computed."""
        stride, padding, width, end = self.stride, self.padding, self.width, 0
        if of_fine:
            first, end = start // stride, stop
            start = min(-((width - 1 - start - padding) // stride), first + -(-padding // stride))
            stop = (stop - 1 + padding) // stride + 1
        first = min(start + -padding // stride, (self.fine - width) // stride, self.coarse - 1)
        first = max(first, 0)
        end = max(end, (stop - 1) * stride - padding + width, first * stride + width)
        fine = slice(first * stride, min(end, self.fine))
        length = self.coarse_length(fine.stop - fine.start)
        return fine, slice(first, min(first + length, self.coarse))


class Halo:
    """The spatial axes of a job whose tiles lie on one side."""

    def __init__(self, slides: Sequence[Slide], side: int, *, of_fine: bool, most: int = 2**62):
        self._of_fine = of_fine
        self._slides = {
            Axis(f"space{dim}", each.fine if of_fine else each.coarse, least=side, most=most): each
            for dim, each in enumerate(slides)
        }
        self.axes = list(self._slides)
        self.fine = {axis: self._reach(slide, 0) for axis, slide in self._slides.items()}
        self.coarse = {axis: self._reach(slide, 1) for axis, slide in self._slides.items()}

    def _reach(self, slide: Slide, side: int) -> Reach:
        def part(start: int, stop: int) -> slice:
            return slide.windows(start, stop, of_fine=self._of_fine)[side]

        stride, lead = slide.stride, -(-slide.padding // slide.stride) * slide.stride
        slope, spread = stride, max(lead - slide.padding, lead - stride + 1) + slide.width - 1
        if self._of_fine:
            slope, spread = 1, spread + slide.width + stride - 2 + slide.padding
        if side == 0:
            return Reach(part, slope, spread)
        return Reach(part, slope / stride, (spread + 2 * slide.padding - slide.width) / stride + 2)

    def windows(self, tile: Tile) -> list[tuple[slice, slice]]:
        spans = [(slide, tile.span(axis)) for axis, slide in self._slides.items()]
        return [slide.windows(s.start, s.stop, of_fine=self._of_fine) for slide, s in spans]

    def inside(self, tile: Tile) -> tuple[Any, ...]:
        """Where the tile lies in what its windows give."""
        starts = [both[not self._of_fine].start for both in self.windows(tile)]
        pairs = zip(map(tile.span, self.axes), starts, strict=True)
        return ..., *(slice(span.start - start, span.stop - start) for span, start in pairs)


def each_dim(values: Sequence[int], ndim: int) -> list[int]:
    """A list of one number stands for that number in each dimension."""
    return list(values) * ndim if len(values) == 1 else list(values)
