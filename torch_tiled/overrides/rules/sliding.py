"""The spatial axes of a job whose tiles overlap by a halo."""

from collections.abc import Sequence
from typing import Any

from torch_tiled.backends.shared.sliding import Slide
from torch_tiled.tiling import Axis, Tile
from torch_tiled.tiling.nest import Reach


class Halo:
    """Axes along a sliding op's fine side (a convolution's input) or coarse side (its output)."""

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
        """Where the tile lies in the result of the op on its windows."""
        starts = [both[not self._of_fine].start for both in self.windows(tile)]
        pairs = zip(map(tile.span, self.axes), starts, strict=True)
        return ..., *(slice(span.start - start, span.stop - start) for span, start in pairs)
