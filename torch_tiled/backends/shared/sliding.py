"""The geometry of pooling and convolution, whose tiles overlap by a halo.

The fine side is the input of a pooling or a plain convolution, and the output of a transposed one.
A window of it that starts at a multiple of the stride gives, under the op's own padding, a stretch
of the coarse side. Only the stretch's ends see padding that the whole does not, and they are cut.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from torch_tiled.backends.shared.reducers import flat_index
from torch_tiled.tiling.call import Call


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

    def unread(self, windows: tuple[slice, slice]) -> int:
        """The end of a fine window that no tap reaches: a transposed op's `output_padding`."""
        fine, coarse = (each.stop - each.start for each in windows)
        return fine + 2 * self.padding - self.width - (coarse - 1) * self.stride


def each_dim(values: Sequence[int], ndim: int) -> list[int]:
    """A list of one number stands for that number in each dimension."""
    return list(values) * ndim if len(values) == 1 else list(values)


def spatial_ndim(call: Call) -> int:
    return int(re.findall(r"(\d)d", call.name)[0])


def pooling_slides(call: Call, coarse: Tensor) -> list[Slide]:
    ndim = spatial_ndim(call)
    lists = call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"]
    numbers = [each_dim(each, ndim) for each in (*lists, call.get("dilation", [1]))]
    rows = zip(call["self"].shape[-ndim:], coarse.shape[-ndim:], *numbers, strict=True)
    return [Slide(*row, call["ceil_mode"]) for row in rows]  # type: ignore[call-arg]


def in_whole_plane(indices: Tensor, slides: Sequence[Slide], windows: Sequence[slice]) -> Tensor:
    """A max pooling's indices, from those that count in a fine window."""
    starts, lengths = [w.start for w in windows], [w.stop - w.start for w in windows]
    return flat_index(indices, starts, lengths, [each.fine for each in slides], range(len(slides)))


def per_dimension(call: Call, *names: str) -> list[list[int]]:
    return [each_dim(call[name], call["weight"].dim() - 2) for name in names]


def convolution_slides(call: Call, fine: Sequence[int], coarse: Sequence[int]) -> list[Slide]:
    """From the shapes of both sides."""
    lists = per_dimension(call, "stride", "padding", "dilation")
    rows = zip(fine[2:], coarse[2:], call["weight"].shape[2:], *lists, strict=True)
    return [Slide(*row) for row in rows]


def convolved_shape(call: Call) -> list[int]:
    """Also checks the call."""
    input, weight, bias, groups = (call[name] for name in ("input", "weight", "bias", "groups"))
    tensors = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
    if len({each.dtype for each in tensors.values()}) > 1:
        found = ", ".join(f"{name} is {each.dtype}" for name, each in tensors.items())
        raise RuntimeError(f"{call.label}: the tensors must have the same dtype, but {found}.")
    taken, made = len(weight), weight.shape[1] * groups
    taken, made = (taken, made) if call["transposed"] else (made, taken)
    if groups < 1 or len(weight) % groups or input.dim() != weight.dim() or input.shape[1] != taken:
        raise RuntimeError(
            f"{call.label}: an input of shape {list(input.shape)} does not match a weight of shape "
            f"{list(weight.shape)} in {groups} groups."
        )
    if bias is not None and bias.shape != (made,):
        raise RuntimeError(
            f"{call.label}: the bias must have shape [{made}], not {list(bias.shape)}."
        )
    lists = per_dimension(call, "stride", "padding", "dilation", "output_padding")
    shape = [len(input), made]
    if min(lists[0] + lists[2]) > 0 <= min(lists[1]):
        for length, *numbers, extra in zip(input.shape[2:], weight.shape[2:], *lists, strict=True):
            slide = Slide(length, length, *numbers)
            grown = (length - 1) * slide.stride - 2 * slide.padding + slide.width + extra
            shape.append(grown if call["transposed"] else slide.coarse_length(length))
    if min(shape[2:], default=0) <= 0:
        raise RuntimeError(
            f"{call.label}: stride, padding and dilation of {lists[:3]} give no output for an "
            f"input of shape {list(input.shape)} and a weight of shape {list(weight.shape)}."
        )
    return shape
