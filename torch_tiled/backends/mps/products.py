"""Matrix products written in place, by Apple's kernel on tiles of the tensors' own buffers."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_tiled import _C
from torch_tiled.backends.dtypes import HALF_TYPES
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import products as portable
from torch_tiled.backends.shared.products import Contraction, ProductNest, contract
from torch_tiled.common import tape
from torch_tiled.tiling import UNLIMITED, Axis, Input, Job, Tile, device_of, limits_for, pacing

# On M1 and M2, a sibling of Apple's kernel writes NaN rows past 2**31 bytes (Metal.jl#381).
_MOST_ARRAY_BYTES = 2**30
_MOST_SEPARATE_MATRICES = 64  # In one command buffer.
_WORTH_A_DISPATCH = 2**16  # Elements of one matrix.


def _obstacle(device: torch.device) -> str | None:
    if _C.mps.objcxx == "failed":
        raise RouteError("the Objective-C++ failed to build (`pip install -v` shows why)")
    if _C.mps.objcxx != "built":
        return "this build has no Objective-C++"
    return None if _C.mps.can_multiply() else "it needs macOS 15"


def _cases() -> Iterator[Arguments]:
    def matrices(rows: int, columns: int, dtype: torch.dtype, layout: str) -> Tensor:
        values = torch.randn(1 + 2 * rows * columns).to(dtype)[1:]  # At an odd offset.
        if layout == "transposed":
            return values.view(2, columns, rows).mT
        packed = values.view(2, rows, columns)
        return packed[1:].expand(2, -1, -1) if layout == "shared" else packed

    layouts = ("packed", "transposed")
    pairs = [*itertools.product(layouts, layouts), ("shared", "packed")]
    shapes = [(53, 19, 37), (1, 33, 1), (5, 1, 7), (3, 4099, 2)]
    for dtype, (left, right), (m, k, n) in itertools.product(FLOAT_DTYPES, pairs, shapes):
        a, b = matrices(m, k, dtype, left), matrices(k, n, dtype, right)
        yield (contract(a, b, None, matrices(m, n, dtype, "packed"), 1, 0),)
    a, b = matrices(257, 256, torch.float32, "shared"), matrices(256, 3, torch.float32, "packed")
    yield (contract(a, b, None, torch.empty(2, 257, 3), 1, 0),)
    # M5 has got these wrong, as batches against one square matrix (pytorch#180776).
    for dtype, (batch, m, k) in itertools.product(HALF_TYPES, [(2, 13, 1024), (6, 6, 634)]):
        a, square = torch.randn(batch, m, k).to(dtype), torch.randn(1, k, k).to(dtype)
        for b in (square.expand(batch, k, k), square.repeat(batch, 1, 1).mT):
            yield (contract(a, b, None, torch.empty_like(a), 1, 0),)
    # Summed in a half type, this would stall far below 8192.
    for dtype in FLOAT_DTYPES:
        ones = torch.ones(1, 17, 8192, dtype=dtype)
        yield (contract(ones, ones.mT, None, torch.empty(1, 17, 17, dtype=dtype), 1, 0),)


# Each tile waits for the GPU, which a call that torch can take whole has no need to do.
@native_route(
    "products", portable.multiply, _cases, obstacle=_obstacle, only_for_tiling=True, devices=["mps"]
)
def multiply(product: Contraction) -> Job | None:
    if not _is_expressible(product):
        return None
    nest = ProductNest(product, "objective-c++")
    nest.rows.least, nest.columns.least = 1, UNLIMITED  # Only whole rows lie packed in the result.
    a, a_is_transposed = _as_stored(nest, product.a, nest.of_a)
    b, b_is_transposed = _as_stored(nest, product.b, nest.of_b)
    a.contiguous |= a_is_transposed  # It stops being packed when its rows are cut.
    out = nest.fill(product.out, axes=nest.of_out, contiguous=_needs_staging(product.out))

    def kernel(tile: Tile) -> None:
        left, right = tile.read(a), tile.read(b)
        left, right = left.mT if a_is_transposed else left, right.mT if b_is_transposed else right
        _multiply_in_place(left, right, tile.write(out))

    most = min(_MOST_ARRAY_BYTES, limits_for(product.device).max_bytes) // product.a.itemsize
    for axes in (nest.of_a, nest.of_b, nest.of_out):
        nest.bound("an array", axes, most)
    if not all(each.contiguous or each.tensor.is_contiguous() for each in nest.operands):
        nest.bound("a batch with gaps", nest.batch, _MOST_SEPARATE_MATRICES)
    return nest.job(kernel)


def _is_expressible(product: Contraction) -> bool:
    tensors = (product.a, product.b, product.out)
    is_bare = product.is_plain_bmm and product.addend is None and product.alpha == 1
    if not is_bare or (dtype := product.out.dtype) not in FLOAT_DTYPES:
        return False
    return all(x.dtype == dtype and x.numel() and device_of(x).type == "mps" for x in tensors)


def _as_stored(nest: ProductNest, matrices: Tensor, axes: Sequence[Axis]) -> tuple[Input, bool]:
    """The operand with its fastest axis last, so that staging it never transposes."""
    is_transposed = matrices.stride(1) == 1 and not matrices[0].is_contiguous()
    if is_transposed:
        matrices, axes = matrices.mT, [axes[0], axes[2], axes[1]]
    return nest.read(matrices, axes=axes, contiguous=_needs_staging(matrices)), is_transposed


def _needs_staging(matrices: Tensor) -> bool:
    # A batch with gaps takes one dispatch a matrix, which for small ones costs more than a copy.
    is_large = matrices[0].numel() >= _WORTH_A_DISPATCH
    return not (matrices[0] if is_large else matrices).is_contiguous()


@tape.step
def _multiply_in_place(*tiles: Tensor) -> None:
    storages = [tile.untyped_storage() for tile in tiles]
    views = [
        _C.mps.Matrices(storage.nbytes(), tile.storage_offset(), tile.shape, tile.stride())
        for storage, tile in zip(storages, tiles, strict=True)
    ]
    multiplications = _C.mps.describe_product(*views, tiles[0].itemsize)
    if multiplications is None:
        raise RouteError("a tile has no packed form")
    element = getattr(_C.mps.Element, str(tiles[0].dtype).removeprefix("torch."))
    # Torch's queue may still be filling the operands, or reading what the result's memory held.
    pacing.wait(tiles[0].device)
    try:
        _C.mps.multiply(*(storage.data_ptr() for storage in storages), element, multiplications)
    except RuntimeError as error:
        raise RouteError(str(error)) from error
