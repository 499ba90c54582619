"""Ops that treat some dimensions as a batch. Torch's own kernel runs on tiles of whole slices."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.shared.sliding import spatial_ndim
from torch_tiled.errors import NoTileFits
from torch_tiled.ops import checks
from torch_tiled.overrides.rules.shared import wide
from torch_tiled.tiling import Tile, aliasing, inside_op, layout
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import Axes, Nest, loops, start_of

_WORKING_COPIES = 4  # What sorts, transforms and factorisations allocate beside their results.
# The dimensions of one sample, for the arguments and results of linear algebra that are no matrix.
_SAMPLE_NDIMS = dict.fromkeys(["pivots", "LU_pivots", "tau", "eigenvalues", "S"], 1)
_SAMPLE_NDIMS |= dict.fromkeys(["linalg_eigvals ", "_linalg_eigvals "], 1)  # Nameless results.
_SAMPLE_NDIMS |= dict.fromkeys(["info", "sign", "logabsdet", "_linalg_det result"], 0)


def _run(
    call: Call,
    axes: Axes,
    axes_of: Callable[[str, Tensor], Axes],
    results: Sequence[Tensor | None] | None = None,
    adjust: Callable[[Tensor], dict[str, Any]] = lambda first: {},
    **replaced: Any,
) -> None:
    """`axes_of` places each tensor by its name. `adjust` gives the arguments that depend on the
    first input's tile."""
    nest, signature = Nest(call.device, axes), call.signature
    tensors = {name: replaced.get(name, x) for name, x in call.inputs_that_are_tensors.items()}
    inputs = {name: nest.read(x, axes=axes_of(name, x)) for name, x in tensors.items()}
    outputs = [
        nest.write(out, axes=axes_of(name, out)) if out is not None and out.numel() else None
        for name, out in zip(signature.result_names, results or call.results, strict=True)
    ]
    nest.allocates(max(inputs.values(), key=lambda each: each.tensor.numel()), _WORKING_COPIES)
    for output in filter(None, outputs):
        nest.allocates(output)
    for operand in (*inputs.values(), *filter(None, outputs)):
        # The CPU's kernels for images ignore the strides of `out`, or give it the input's.
        operand.contiguous = "pool" in call.name or "_pad" in call.name

    def kernel(tile: Tile) -> None:
        tiles = {name: tile.read(operand) for name, operand in inputs.items()}
        changes = replaced | tiles | adjust(next(iter(tiles.values())))
        targets = [tile.write(output) if output else None for output in outputs]
        if signature.is_in_place and targets[0] is not None:
            targets[0].copy_(changes.pop("self"))
        call.compute_into(targets, **changes)

    if any(outputs):
        nest.run(kernel, passes=20)


def _keeping_whole(call: Call, whole: Sequence[int], **options: Any) -> None:
    results = options.get("results") or call.results
    axes = loops(results[0].shape, whole)
    _run(call, axes, lambda name, tensor: axes, **options)


def along_dim(call: Call) -> None:
    """The op works along `dim`, which may be several, or by default along the last."""
    x, dims = call.inputs[0], call.get("dim", -1 if "median" not in call.name else None)
    if dims is None:
        raise NoTileFits("it needs all values at once")
    dims = [checks.dimension(call.label, d, x) for d in (dims if type(dims) is list else [dims])]
    if "median" in call.name:  # Its meta kernel speaks for CUDA, where it is not deterministic.
        call.results = call.results_like(layout.on_meta(x).max(dims[0], call["keepdim"]))
    if call.get("keepdim") is False and x.dim():
        kept = [result.unsqueeze(dims[0]) for result in call.results]
        return _keeping_whole(call, dims, results=kept, keepdim=True)
    _keeping_whole(call, dims)


def across_dim(call: Call) -> None:
    """The op works on each slice that has one index along `dim`."""
    x = call.inputs[0]
    dim = checks.dimension(call.label, call["dim"], x)
    _keeping_whole(call, [each for each in range(x.dim()) if each != dim])


def layers(call: Call) -> None:
    ndim = call["input"].dim()
    _keeping_whole(call, range(ndim - len(call["normalized_shape"]), ndim))


def _leading(call: Call, count: int, **options: Any) -> None:
    axes = loops(call.inputs[0].shape[:count])
    _run(call, axes, lambda name, tensor: [*axes, *[None] * (tensor.dim() - count)], **options)


def samples(call: Call) -> None:
    is_batched = call.inputs[0].dim() > {"im2col": 3, "col2im": 2}.get(call.name, 0)
    _leading(call, int(is_batched))


def planes(call: Call) -> Any:
    """The op treats each channel of each sample by itself."""
    count = call.inputs[0].dim() - spatial_ndim(call)
    if 0 in call.inputs[0].shape[:count]:  # No work is launched. Some meta kernels fail on this.
        with inside_op():
            return call.stock()
    if "input_size" not in call.arguments:
        return _leading(call, count)
    size = call["input_size"][count:]
    return _leading(call, count, adjust=lambda grad: {"input_size": [*grad.shape[:count], *size]})


def labelled(call: Call, labels: str) -> None:
    """`labels` name the dimensions of the tensors as in einsum. A dot keeps one whole."""
    names = [*call.inputs_that_are_tensors, *call.signature.result_names]
    words = dict(zip(names, re.split("[,>]", labels), strict=True))
    letters = labels.partition(">")[2]
    axes = dict(zip(letters, loops(call.results[0].shape), strict=True))
    _run(call, [*axes.values()], lambda name, tensor: [axes.get(each) for each in words[name]])


def matrices(call: Call) -> None:
    """Linear algebra, on batches that broadcast."""
    results, replaced = list(call.results), {}
    if call.name == "_linalg_solve_ex":  # Or a tile's shape could pass for a batch of vectors.
        a, b = call["A"], call["B"]
        if b.dim() == 1 or b.shape == a.shape[:-1]:
            b, results[0] = b.unsqueeze(-1), results[0].unsqueeze(-1)
        replaced["B"] = b[(None,) * (a.dim() - b.dim())]

    def ndim(name: str) -> int:
        return _SAMPLE_NDIMS.get(f"{call.name} {name}", _SAMPLE_NDIMS.get(name, 2))

    named = zip(call.signature.result_names, results, strict=True)
    axes = loops(max((each.shape[: each.dim() - ndim(name)] for name, each in named), key=len))

    def axes_of(name: str, tensor: Tensor) -> Axes:
        return [*axes, *[None] * ndim(name)]

    def with_layout_of_a(a: Tensor) -> dict[str, Any]:
        """Torch transposes A if it is contiguous, so a tile needs the whole A's layout."""
        if call.signature.first != "A":
            return {}
        return {"A": a.contiguous() if call["A"].is_contiguous() else a.mT.contiguous().mT}

    _run(call, axes, axes_of, results, with_layout_of_a, **replaced)


def decomposed(call: Call) -> Any:
    """Torch's own way to make the op of simpler ones, whose temporaries ignore the budget."""
    decomposition = internals.decomposition_of(call.functional_form)
    if decomposition is None:
        raise NoTileFits("one of its slices is too large")
    return decomposition(*call.inputs)


def scan(call: Call) -> Sequence[Tensor]:
    """Cumulative ops. Each tile along `dim` is joined to the last values of the one before."""
    x, has_indices = call["self"], call.name.endswith("_helper")
    if has_indices:
        results = [call["values"], call["indices"]]
    else:  # `_logcumsumexp` has no meta kernel.
        results = [call.allocate(x)] if call.name == "_logcumsumexp" else call.results
    dim = checks.dimension(call.label, call["dim"], x)
    is_in_place = aliasing.overlap(x, results[0])  # A tile that failed could not be redone.
    nest = Nest(call.device, axes := loops(x[None].shape, [dim + 1] if is_in_place else []))
    source = nest.read(x[None], wide(results[0]))
    outputs = [nest.write(result[None], wide(result)) for result in results]
    nest.allocates(source, 6 if has_indices else 3, torch.int64 if has_indices else None)
    dim, along = dim + 1 if x.dim() else 0, axes[dim + 1] if x.dim() else None
    name = call.name.strip("_").removesuffix("_helper")

    def kernel(tile: Tile) -> None:
        last = None
        for step in tile.steps():
            found = [step.write(output) for output in outputs]
            getattr(torch, name)(step.read(source), dim, out=found if has_indices else found[0])
            if last is not None:
                _join(name, found, last, start_of(step, along))
            last = [each.narrow(dim, -1, 1).clone() for each in found]

    if x.numel():
        try:
            nest.run(kernel, walked=[along], passes=10)
        except NoTileFits:
            if not is_in_place:
                raise
            scan(call.replace(self=x.clone()))
    return results


def _join(name: str, found: list[Tensor], last: list[Tensor], start: int) -> None:
    joins = {"cumsum": torch.add, "cumprod": torch.mul, "logcumsumexp": torch.logaddexp}
    if name in joins:
        joins[name](found[0], last[0], out=found[0])  # type: ignore[operator]
        return
    # As in torch, NaN beats every number, and the last of equals wins.
    wins = (found[0] >= last[0] if name == "cummax" else found[0] <= last[0]) | found[0].isnan()
    found[1].copy_((found[1] + start).where(wins, last[1]))
    found[0].copy_(found[0].where(wins, last[0]))
