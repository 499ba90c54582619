"""Pooling of planes that are too large for one tile, and unpooling."""

import torch
from torch import Tensor

from torch_tiled.backends.shared.sliding import in_whole_plane, pooling_slides, spatial_ndim
from torch_tiled.common.tensors import tensors_in
from torch_tiled.overrides.rules import indexing
from torch_tiled.overrides.rules.shared import wide
from torch_tiled.overrides.rules.sliding import Halo
from torch_tiled.tiling import Tile
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import Nest, loops, with_halo


def pool(call: Call) -> None:
    x, results = call["self"], call.results
    slides = pooling_slides(call, results[0])

    def attempt(side: int) -> None:
        halo = Halo(slides, side, of_fine=False)
        nest = Nest(call.device, [*loops(x.shape[: -len(slides)]), *halo.axes])
        source, outputs = nest.read_windows(x, halo.fine), [*map(nest.write, results)]
        nest.allocates(outputs[-1], 4, reaches=halo.coarse)

        def kernel(tile: Tile) -> None:
            found = tensors_in(call.functional(self=tile.read(source)))
            values, *indices = [each[halo.inside(tile)] for each in found]
            tile.write(outputs[0]).copy_(values)
            for local in indices:
                fine = [each for each, _ in halo.windows(tile)]
                tile.write(outputs[1]).copy_(in_whole_plane(local, slides, fine))

        nest.run(kernel, passes=10 * slides[0].taps ** len(slides))

    with_halo(attempt)


def gradient(call: Call) -> Tensor:
    grad, x = call.inputs[:2]
    result, slides = call.allocate(x), pooling_slides(call, grad)

    def attempt(side: int) -> None:
        halo = Halo(slides, side, of_fine=True)
        nest = Nest(call.device, [*loops(x.shape[: -len(slides)]), *halo.axes])
        grads = nest.read_windows(grad, halo.coarse, wide(x))
        source, output = nest.read_windows(x, halo.fine, wide(x)), nest.write(result)
        nest.allocates(output, 4, wide(x), reaches=halo.fine)

        def kernel(tile: Tile) -> None:
            found = call.functional(grad_output=tile.read(grads), self=tile.read(source))
            tile.write(output).copy_(found[halo.inside(tile)])

        nest.run(kernel, passes=10 * slides[0].taps ** len(slides))

    with_halo(attempt)
    return result


def by_indices(call: Call) -> Tensor:
    """max_pool2d's gradient, from recomputed indices. The host has no kernel to fall back on."""
    _, indices = torch.ops.aten.max_pool2d_with_indices(*call.inputs[1:])
    return torch.ops.aten.max_pool2d_with_indices_backward(*call.inputs, indices)


def to_indices(call: Call) -> Tensor:
    """Unpooling, and the gradient of a max pooling: each value goes to its place in a plane."""
    values, ndim, is_gradient = call.inputs[0], spatial_ndim(call), "backward" in call.name
    if call["indices"].shape != values.shape:
        raise RuntimeError(f"{call.label}: the indices must have shape {list(values.shape)}.")
    shape = call["self"].shape if is_gradient else [*values.shape[:-ndim], *call["output_size"]]
    result = call.new(shape, values.dtype).zero_()
    table, index, values = (each.flatten(-ndim) for each in (result, call["indices"], values))
    indexing.check_range(call, index, table, table.dim() - 1)
    (indexing.combine if is_gradient else indexing.put)(table, table.dim() - 1, index, values)
    return result
