"""Convolution, pooling and resampling, by the geometry that the patch uses for tiles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared import sliding
from torch_tiled.backends.shared.resampling import line_maps
from torch_tiled.backends.shared.sliding import Slide
from torch_tiled.deferring.graph import boxes, passes, windows
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Need
from torch_tiled.deferring.graph.windows import COARSE, FINE, Windows
from torch_tiled.deferring.rules.slices import as_returned
from torch_tiled.deferring.rules.trials import dry_results, order_of
from torch_tiled.deferring.tensor import is_large, node_of, read, result, results
from torch_tiled.errors import NoTileFits
from torch_tiled.tiling.call import Call, tensors_in

aten = torch.ops.aten


def _order_for(call: Call, ndim: int) -> list[int] | None:
    is_channels_last = call.memory_format(ndim) in (torch.channels_last, torch.channels_last_3d)
    return [0, *range(2, ndim), 1] if is_channels_last else None


def _geometry(call: Call) -> dict[str, Any]:
    names = "stride", "padding", "dilation"
    return dict(zip(names, sliding.per_dimension(call, *names), strict=True), groups=call["groups"])


def _convolved(
    call: Call, source: Tensor, bias: Tensor | None, shape: Sequence[int], side: int
) -> Tensor:
    """A plain convolution if the result is on the coarse `side`, and else a transposed one."""
    fine, coarse = (shape, source.shape) if side == FINE else (source.shape, shape)
    slides, geometry = sliding.convolution_slides(call, fine, coarse), _geometry(call)
    # Nodes, since these get a copy of their tensor if the result outlives the call.
    parameters = [None if each is None else node_of(each) for each in (call["weight"], bias)]

    def convolve(parts: Windows, block: Tensor) -> Tensor:
        unread = [*map(Slide.unread, slides, parts)] if side == FINE else [0] * len(slides)
        given = block, *(node and node.values for node in parameters)
        return aten.convolution(*given, transposed=side == FINE, output_padding=unread, **geometry)

    operands = [(node_of(source), COARSE if side == FINE else FINE)]
    node = windows.Convolved(convolve, operands, slides, side, shape, source.dtype)
    return result(node.plan(call["weight"].numel() // shape[1]), _order_for(call, len(shape)))


def convolve(call: Call) -> Any:
    if is_large(call["weight"]) or is_large(call["bias"]) or not call["input"].numel():
        return NotImplemented
    side = FINE if call["transposed"] else COARSE
    return _convolved(call, call["input"], call["bias"], sliding.convolved_shape(call), side)


def convolution_gradients(call: Call) -> Any:
    grad, x, weight = call.inputs[:3]
    wanted, is_transposed = call["output_mask"], call["transposed"]
    if is_large(weight):
        return NotImplemented
    side, fine, coarse = (COARSE, grad, x) if is_transposed else (FINE, x, grad)
    return (
        _convolved(call, grad, None, x.shape, side) if wanted[0] else None,
        _weight_gradient(call, fine, coarse) if wanted[1] else None,
        grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None,
    )


def _weight_gradient(call: Call, fine: Tensor, coarse: Tensor) -> Tensor:
    """That of a plain convolution from `fine` to `coarse`, summed over blocks of the latter."""
    slides = sliding.convolution_slides(call, fine.shape, coarse.shape)
    weight = read(call["weight"])
    inputs, grads = node_of(fine), node_of(coarse)
    total = torch.zeros_like(weight, dtype=accumulation_dtype(weight.dtype))
    options = _geometry(call) | {"transposed": False, "output_padding": [0] * len(slides)}
    options["output_mask"] = [False, True, False]

    def needs(box: Box) -> list[Need]:
        leading, parts = (box[0], inputs.everything[1]), windows.windows_of(slides, box, COARSE)
        return [(grads, box), (inputs, windows.window_box(leading, parts, FINE))]

    walk = passes.Pass(grads.everything, needs, is_summed=True, uncut=[1], copies=3)
    for box, (grad, window) in walk:
        computed = windows.window_box(box[:2], windows.windows_of(slides, box, COARSE), COARSE)
        lengths = map(Slide.coarse_length, slides, window.shape[2:])
        padded = grad.new_zeros(*grad.shape[:2], *lengths)  # The halo is another block's.
        padded[boxes.slices(box, computed)] = grad
        total += aten.convolution_backward(padded, window, weight, None, **options)[1]
    return total.to(weight.dtype)


def pool(call: Call) -> Any:
    likes, bare = dry_results(call), call.without_tensors()
    slides, source = sliding.pooling_slides(call, likes[0]), node_of(call["self"])

    def values(parts: Windows, block: Tensor) -> Tensor:
        return tensors_in(bare.functional(self=block))[0]

    def indices(parts: Windows, block: Tensor) -> Tensor:
        local = bare.functional(self=block)[1]
        return sliding.in_whole_plane(local, slides, [fine for fine, _ in parts])

    nodes = [
        windows.Slid(function, [(source, FINE)], slides, COARSE, like.shape, like.dtype)
        for function, like in zip((values, indices), likes, strict=False)
    ]
    return as_returned(results(nodes, _order_for(call, likes[0].dim())))


def pooling_gradient(call: Call) -> Any:
    (grad, x), bare = call.inputs[:2], call.without_tensors()
    forward = getattr(aten, call.name.removesuffix("_backward"))

    def gradient(parts: Windows, grads: Tensor, block: Tensor) -> Tensor:
        # The saved indices count in the whole plane, so those of the window are found again.
        indices = forward(block, *bare.inputs[2:-1])[1] if "indices" in bare.arguments else None
        return bare.functional(grad_output=grads, self=block, indices=indices)

    operands = [(node_of(grad), COARSE), (node_of(x), FINE)]
    node = windows.Slid(
        gradient, operands, sliding.pooling_slides(call, grad), FINE, x.shape, x.dtype
    )
    return result(node, _order_for(call, x.dim()))


def resample(call: Call) -> Any:
    source, (like,) = call.inputs[0], dry_results(call)
    try:
        maps = line_maps(call, like.shape)
    except NoTileFits:
        return NotImplemented
    is_integral = not (source.is_floating_point() or source.is_complex())
    if is_integral and not all(each.is_copy for each in maps):  # Torch rounds those its own way.
        return NotImplemented
    return result(windows.Resampled(node_of(source), maps, like.shape), order_of(like))
