"""What Metal and CUDA agree on about a launch."""

from torch import Tensor

GROUP_SIZE, SIMD_WIDTH = 256, 32  # As in common.metal.

# How each reaches a kernel:
#
#   tensor       device T*, at its storage offset; pass its sizes and strides yourself
#   None         a pointer that the kernel does not follow
#   int, bool    VALUE(long)
#   float        VALUE(float); an int will not do
#   tuple        VALUE(a struct of longs), or of floats if its first element is one
Argument = Tensor | int | float | tuple[int, ...] | tuple[float, ...] | None


def groups_for(count: int, per_group: int = GROUP_SIZE) -> int:
    """How many groups cover `count` items: by default, one for each thread."""
    return -(-count // per_group)


def groups_for_simd(count: int) -> int:
    """How many groups have a SIMD group for each of `count` items."""
    return groups_for(count, GROUP_SIZE // SIMD_WIDTH)


class RouteError(RuntimeError):
    """A native route cannot work on this machine, though the call is sound."""
