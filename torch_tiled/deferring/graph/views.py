"""Views as nodes. Any sizes, strides and offset over a storage become two kinds of them."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_tiled.deferring.graph import boxes
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Need, NewBlock, Node, cell_volume

_MOST_WASTE = 4


class Geometry(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    offset: int = 0


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape))]


def unravelled(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [flat // step % n for step, n in zip(contiguous_strides(shape), shape, strict=True)]


class Affine(NamedTuple):
    """Element i of a view is element `start + sum(i[dim] * steps[dim])` of its source."""

    sizes: tuple[int, ...]
    start: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]

    def bounds(self, box: Box) -> Box:
        low, high = list(self.start), list(self.start)
        for (first, stop), steps in zip(box, self.steps, strict=True):
            for axis, step in enumerate(steps):
                if step:
                    low[axis] += step * first
                    high[axis] += step * (stop - 1)
        return tuple([(a, b + 1) for a, b in zip(low, high, strict=True)])

    def view(self, bounded: Tensor, box: Box) -> Tensor:
        """`box` of the view, in a tensor that holds its bounds."""
        strides = bounded.stride()
        own = [sum([a * b for a, b in zip(each, strides, strict=True)]) for each in self.steps]
        return bounded.as_strided(boxes.lengths(box), own)

    def drivers(self, axis: int) -> list[int]:
        """The dimensions that move along an axis of the source."""
        return [dim for dim, steps in enumerate(self.steps) if steps[axis]]


class Strided(Node):
    """Any slice, transpose, expansion, diagonal or splitting of dimensions."""

    cost = 0

    def __init__(self, source: Node, affine: Affine) -> None:
        super().__init__(affine.sizes, source.dtype, source.device, source)
        self.source, self.affine = source, affine
        shared = [affine.drivers(axis) for axis in range(len(source.shape))]
        # A part of such a dimension can leave most of its bounds unused.
        self._sparse_dims = {dim for dims in shared if len(dims) > 1 for dim in dims}
        self._sparse_dims |= {d for d, each in enumerate(affine.steps) if sum(map(bool, each)) > 1}
        self._least_piece = cell_volume(self.dtype, self.device) if self._sparse_dims else 0

    def _pieces(self, box: Box) -> list[Box]:
        dims = [dim for dim in self._sparse_dims if box[dim][1] - box[dim][0] > 1]
        most = max(_MOST_WASTE * boxes.volume(box), self._least_piece)
        if not dims or boxes.volume(self.affine.bounds(box)) <= most:
            return [box]
        outermost = max(dims, key=lambda dim: self.affine.steps[dim])
        return [piece for half in boxes.halves(box, outermost) for piece in self._pieces(half)]

    def needs(self, box: Box) -> list[Need]:
        pieces = self._pieces(box) if self._sparse_dims and self.source.values is None else [box]
        return [(self.source, self.affine.bounds(piece)) for piece in pieces]

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        if len(blocks) == 1:
            return self.affine.view(blocks[0], box)
        result = new(boxes.lengths(box), self.dtype)
        for piece, block in zip(self._pieces(box), blocks, strict=True):
            result[boxes.slices(piece, box)].copy_(self.affine.view(block, piece))
        return result

    def elements(self, coordinates: Sequence[Tensor]) -> Tensor | None:
        def along(axis: int) -> Tensor:
            terms = [coordinates[d] * self.affine.steps[d][axis] for d in self.affine.drivers(axis)]
            return sum(terms, coordinates[0] * 0 + self.affine.start[axis])

        return self.source.elements([*map(along, range(len(self.source.shape)))])


class Merged(Node):
    """Its source, with dimensions `dim` and `dim + 1` as one."""

    def __init__(self, source: Node, dim: int) -> None:
        shape = source.shape
        merged = (*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :])
        super().__init__(merged, source.dtype, source.device, source)
        self.source, self.dim, self._inner = source, dim, shape[dim + 1]

    def needs(self, box: Box) -> list[Need]:
        """The end of a first row, whole rows, and the start of a last one."""
        (start, stop), inner, needs = box[self.dim], self._inner, []
        while start < stop:
            row, first = divmod(start, inner)
            rows = 1 if first else max((stop - start) // inner, 1)
            last = min(inner, stop - row * inner)
            part = boxes.replaced(box, self.dim, (row, row + rows), (first, last))
            needs.append((self.source, part))
            start += rows * (last - first)
        return needs

    def size_of(self, box: Box) -> int:
        start, stop = box[self.dim]
        return 0 if start // self._inner == (stop - 1) // self._inner else boxes.volume(box)

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        dim = self.dim
        if len(blocks) == 1:
            return blocks[0].flatten(dim, dim + 1)
        result, at = new(boxes.lengths(box), self.dtype), 0
        for block in blocks:
            rows = block.shape[dim : dim + 2]
            result.narrow(dim, at, rows.numel()).unflatten(dim, rows).copy_(block)
            at += rows.numel()
        return result

    def elements(self, coordinates: Sequence[Tensor]) -> Tensor | None:
        dim, index = self.dim, coordinates[self.dim]
        both = index // self._inner, index % self._inner
        return self.source.elements([*coordinates[:dim], *both, *coordinates[dim + 1 :]])


def _digits(number: int, radices: Sequence[int]) -> tuple[int, ...]:
    digits = []
    for radix in radices:
        digit, number = divmod(number, radix)
        digits.append(digit)
    return tuple(digits)


def _split(size: int, stride: int, radices: Sequence[int]) -> list[tuple[int, int]]:
    """A dimension that runs through several axes, as one for each, the outermost first."""
    parts = []
    for radix in reversed(radices):
        inner = radix // stride if stride and not radix % stride else 0
        if 1 < inner < size and not size % inner:
            parts.append((inner, stride))
            size, stride = size // inner, radix
    return [(size, stride), *reversed(parts)]


def fit(shape: Sequence[int], view: Geometry) -> tuple[Affine, list[int], int | None]:
    """The view of a contiguous tensor, and into how many dimensions each of its own is split.

    Last comes an axis whose end the view runs past, if there is one. The map is then wrong.
    """
    radices = contiguous_strides(shape)
    splits = [_split(*each, radices) for each in zip(view.sizes, view.strides, strict=True)]
    parts = [part for split in splits for part in split]
    steps = tuple(_digits(stride * (size > 1), radices) for size, stride in parts)
    affine = Affine(tuple(size for size, _ in parts), _digits(view.offset, radices), steps)
    bounds = affine.bounds(boxes.whole(affine.sizes))
    overrun = [axis for axis in range(1, len(shape)) if bounds[axis][1] > shape[axis]]
    return affine, [*map(len, splits)], max(overrun, default=None)


def strided(source: Node, affine: Affine) -> Node:
    if isinstance(source, Strided):

        def through(index: Sequence[int], start: Sequence[int]) -> tuple[int, ...]:
            moves = [*zip(index, source.affine.steps, strict=True)]
            return tuple(at + sum(i * steps[a] for i, steps in moves) for a, at in enumerate(start))

        origin = [0] * len(source.affine.start)
        steps = tuple(through(each, origin) for each in affine.steps)
        affine = Affine(affine.sizes, through(affine.start, source.affine.start), steps)
        return strided(source.source, affine)
    is_same = affine.sizes == source.shape and affine.steps == _steps_for(source.shape)
    return source if is_same else Strided(source, affine)


def identity_of(node: Node) -> tuple[Node, Affine | None]:
    """Each op makes its own node of a view, so a view is known by its source and its map."""
    return (node.source, node.affine) if isinstance(node, Strided) else (node, None)


def is_reshape(node: Node) -> bool:
    """Whether it has all the elements of its source, in their order."""
    if not isinstance(node, Strided) or math.prod(node.shape) != math.prod(node.source.shape):
        return isinstance(node, Merged)
    radices = contiguous_strides(node.source.shape)
    own = zip(node.shape, contiguous_strides(node.shape), node.affine.steps, strict=True)
    return all(n == 1 or sum(map(operator.mul, steps, radices)) == step for n, step, steps in own)


def values_of(node: Node) -> Tensor | None:
    """Those of a leaf, or of a view of one."""
    source, affine = identity_of(node)
    if affine is None or source.values is None:
        return source.values
    return affine.view(source.values[boxes.slices(affine.bounds(node.everything))], node.everything)


def _steps_for(shape: Sequence[int], order: Sequence[int] = ()) -> tuple[tuple[int, ...], ...]:
    dims = range(len(shape))
    return tuple(tuple(int(a == d and shape[d] > 1) for a in dims) for d in order or dims)


def viewed(storage: Node, view: Geometry) -> Node:
    """A view of the storage whose elements are those of the node, in row-major order."""
    while isinstance(storage, Merged) and storage.values is None:
        storage = storage.source
    affine, counts, overrun = fit(storage.shape, view)
    while overrun is not None:
        storage = Merged(storage, overrun - 1)
        affine, counts, overrun = fit(storage.shape, view)
    node = strided(storage, affine)
    for dim, count in enumerate(counts):
        for _ in range(count - 1):
            node = Merged(node, dim)
    return node


def reshaped(node: Node, shape: Sequence[int]) -> Node:
    if tuple(shape) == node.shape:
        return node
    return viewed(node, Geometry(shape, contiguous_strides(shape)))


def permuted(node: Node, order: Sequence[int]) -> Node:
    sizes = tuple(node.shape[dim] for dim in order)
    return strided(node, Affine(sizes, (0,) * len(sizes), _steps_for(node.shape, order)))


def transposed(node: Node) -> Node:
    ndim = len(node.shape)
    return permuted(node, [*range(ndim - 2), ndim - 1, ndim - 2])


def untransposed(node: Node) -> tuple[Node, bool]:
    """The node as it is computed, and whether that is its transpose."""
    if isinstance(node, Strided) and len(node.shape) > 1:
        *_, down, across = node.affine.steps
        if any(down) and across > down:
            return transposed(node), True
    return node, False


def columns(node: Node) -> list[Node]:
    """Its slices along the last dimension, each of which keeps that dimension."""
    *outer, count = node.shape
    steps = _steps_for([*outer, 1])
    return [strided(node, Affine((*outer, 1), (*[0] * len(outer), k), steps)) for k in range(count)]


def expanded(node: Node, shape: Sequence[int]) -> Node:
    steps = ((0,) * len(node.shape),) * (len(shape) - len(node.shape)) + _steps_for(node.shape)
    return strided(node, Affine(tuple(shape), (0,) * len(node.shape), steps))


class Flipped(Node):
    def __init__(self, source: Node, dims: Sequence[int]) -> None:
        super().__init__(source.shape, source.dtype, source.device, source)
        self._source, self._dims = source, dims

    def needs(self, box: Box) -> list[Need]:
        for dim in self._dims:
            (start, stop), length = box[dim], self.shape[dim]
            box = boxes.replaced(box, dim, (length - stop, length - start))
        return [(self._source, box)]

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        return blocks[0].flip([*self._dims])
