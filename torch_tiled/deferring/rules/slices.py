"""Ops that treat some dimensions as a batch. Torch's own kernel runs on blocks of whole slices."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring.graph import boxes, passes
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Need
from torch_tiled.deferring.graph.slices import Along, Slicewise
from torch_tiled.deferring.rules import factories
from torch_tiled.deferring.rules.trials import dry_results, order_of, trial
from torch_tiled.deferring.tensor import is_large, node_of, read, result, results
from torch_tiled.deferring.thresholds import thread
from torch_tiled.ops import checks
from torch_tiled.tiling import allocate, inside_op
from torch_tiled.tiling.call import Call, signature_of, tensors_in

Outline = tuple[Sequence[int], torch.dtype]

_WORKING_COPIES = 8


def slicewise(
    call: Call,
    along: Mapping[str, Along],
    outlines: Sequence[Outline | None],
    *,
    rounds: bool = True,
    order: Sequence[int] | None = None,
    **changes: Any,
) -> Any:
    """`along` has each tensor argument, and `outlines` each result, with None if it is not wanted.

    `changes` replace arguments. If a slice is too large, it returns NotImplemented.
    """
    arguments = call.arguments | changes
    operands = [(node_of(arguments[name]), dims) for name, dims in along.items()]
    for node, dims in operands:
        one_slice = math.prod(n for n, dim in zip(node.shape, dims, strict=True) if dim is None)
        needed = one_slice * node.dtype.itemsize
        is_cut = one_slice < math.prod(node.shape)
        fits = needed <= thread.terms.threshold or (
            is_cut and passes.has_room(_WORKING_COPIES * needed, node.device)
        )
        if node.values is None and not fits:
            return NotImplemented
    bare, names = Call(call.op, arguments, call.label).without_tensors(), [*along]
    is_contiguous = "A" in along and call["A"].is_contiguous()

    def compute(*blocks: Tensor) -> Sequence[Tensor]:
        given = dict(zip(names, blocks, strict=True))
        if (a := given.get("A")) is not None:  # Torch may factor the transpose of a contiguous one.
            given["A"] = a.contiguous() if is_contiguous else a.mT.contiguous().mT
        found = bare.functional(**given)
        return [found] if isinstance(found, Tensor) else found

    def node_for(place: int, outline: Outline) -> Slicewise:
        return Slicewise(lambda *x: compute(*x)[place], operands, *outline, rounds=rounds, cost=20)

    nodes: list[Any] = [each and node_for(place, each) for place, each in enumerate(outlines)]
    is_alike = len(nodes) > 1 and all(nodes) and len({node.shape for node in nodes}) == 1
    if not is_alike:
        return as_returned([node and result(node, order) for node in nodes])
    if order or max(node.nbytes for node in nodes) > thread.terms.threshold:
        return tuple(results(nodes, order))
    outs = [allocate(call.label, node.shape, node.dtype, node.device) for node in nodes]
    for box, blocks in passes.Pass(nodes[0].everything, nodes[0].needs, uncut=nodes[0].uncut):
        for out, values in zip(outs, compute(*blocks), strict=True):  # One call gives them all.
            out[boxes.slices(box)].copy_(values)
    return tuple(outs)


def as_returned(found: Sequence[Tensor | None]) -> Any:
    return found[0] if len(found) == 1 else tuple(found)


def by_slices(call: Call, dims: Sequence[int], outlines: Sequence[Outline], **options: Any) -> Any:
    """For tensors that broadcast, but for `dims`."""
    ndim = len(outlines[0][0])
    along = [None if dim in dims else dim for dim in range(ndim)]
    of_each = {name: along[ndim - t.dim() :] for name, t in call.inputs_that_are_tensors.items()}
    return slicewise(call, of_each, outlines, **options)


def along_dim(call: Call) -> Any:
    x, dims = call.inputs[0], call.get("dim", -1)
    if call.signature.written and call.functional_form is call.op:
        return NotImplemented
    dims = [checks.dimension(call.label, d, x) for d in (dims if type(dims) is list else [dims])]
    if "keepdim" in call.arguments:
        shape = [1 if dim in dims else n for dim, n in enumerate(x.shape)]
        outlines: list[Outline] = [(shape, each.dtype) for each in trial(call, k=1)]
        found = by_slices(call, dims, outlines, keepdim=True, rounds=False)
        is_final = found is NotImplemented or call["keepdim"]
        return found if is_final else tuple(each.squeeze(dims[0]) for each in found)
    if "fft" in call.name:
        outlines = [(each.shape, each.dtype) for each in dry_results(call)]
    elif call.name == "multinomial":
        outlines = [([*x.shape[:-1], call["num_samples"]], torch.int64)]
        if math.prod(outlines[0][0]) * 8 > thread.terms.threshold:  # It must be drawn only once.
            return NotImplemented
    elif torch.Tag.nondeterministic_seeded in call.op.tags:
        return factories.draw(call, uncut=dims)
    else:
        outlines = [(x.shape, each.dtype) for each in trial(call)]
    if call.name == "sort":  # Stable, or its values and indices could come from different orders.
        stable = torch.ops.aten.sort.stable
        call = Call(stable, call.arguments | {"stable": True}, call.label)
        return by_slices(call, dims, outlines, rounds=False, order=order_of(trial(call)[0]))
    return by_slices(call, dims, outlines)


def labelled(call: Call, labels: str) -> Any:
    """`labels` name the dimensions of the tensors as in einsum. A dot keeps one whole."""
    *words, letters = re.split("[,>]", labels)
    tensors, (like,) = call.inputs_that_are_tensors, dry_results(call)
    along = {}
    for (name, tensor), word in zip(tensors.items(), words, strict=True):
        own = word[-tensor.dim() :]
        along[name] = [None if each == "." else letters.find(each) for each in own]
    return slicewise(call, along, [(like.shape, like.dtype)])


def matrices(call: Call) -> Any:
    """Linear algebra, on batches that broadcast."""
    tensors, vectors = call.inputs_that_are_tensors, ["pivots", "LU_pivots", "tau"]
    is_solve = call.name == "_linalg_solve_ex"
    if is_solve and (call["B"].dim() == 1 or call["B"].shape == call["A"].shape[:-1]):
        vectors.append("B")
    samples = {name: each.shape[-1 if name in vectors else -2 :] for name, each in tensors.items()}
    batches = [[*each.shape[: -len(samples[name])]] for name, each in tensors.items()]
    batch = reduce(partial(checks.broadcast, call.label), batches)
    if not batch or (is_solve and batches[0] != batch):  # A solve also returns the factors of A.
        return NotImplemented
    # On an empty batch, torch's kernel checks the call and shapes the results. Some options are
    # for CUDA alone, and not every kernel of MPS is known to take an empty tensor.
    device = "cpu" if call.device.type == "mps" else call.device
    with inside_op():
        empty = {n: tensors[n].new_empty(0, 1, *s, device=device) for n, s in samples.items()}
        likes = tensors_in(call.functional(**empty))
    outlines = [([*batch, *t.shape[2:]], t.dtype) if t.dim() > 1 else None for t in likes]
    along = {name: [*range(len(batch)), *[None] * len(shape)] for name, shape in samples.items()}
    expanded: Any = {n: tensors[n].expand(*batch, *shape) for n, shape in samples.items()}
    found = slicewise(call, along, outlines, **expanded)
    if not isinstance(found, tuple):
        return found
    pairs = zip(found, likes, strict=True)  # For a result that was not asked for, an empty tensor.
    return tuple(like.to(call.device) if each is None else each for each, like in pairs)


def search(call: Call) -> Any:
    """Each value is looked up in one table, or in that of its row."""
    name = "elements" if call.name == "isin" else "self"
    if not isinstance(x := call[name], Tensor):
        return NotImplemented
    along: dict[str, Along] = {}
    for other, table in call.inputs_that_are_tensors.items():
        rows = table.shape[:-1] if call.name == "searchsorted" else ()
        if (rows and rows != x.shape[:-1]) or (other == "boundaries" and table.dim() != 1):
            return NotImplemented  # Torch's kernel words the error.
        along[other] = [*range(len(rows)), *[None] * (table.dim() - len(rows))]
    dtype = torch.bool if call.name == "isin" else torch.int32 if call["out_int32"] else torch.int64
    return slicewise(call, along | {name: range(x.dim())}, [(x.shape, dtype)])


def sampling_gradients(call: Call) -> Any:
    """Of `grid_sample`. A point may read anywhere in its image, so blocks take whole images."""
    grad, image, grid = call.inputs[:3]
    space, by_sample = [*range(1, grid.dim() - 1)], [0, *[None] * (grid.dim() - 1)]
    along: dict[str, Along] = dict.fromkeys(["grad_output", "input", "grid"], by_sample)
    outlines = [(each.shape, each.dtype) for each in (image, grid)]
    if is_large(image):
        return slicewise(call, along, outlines, output_mask=[True, True])
    along |= {"grad_output": [0, None, *space], "grid": [0, *space, None]}
    found = slicewise(call, along, [None, outlines[1]], output_mask=[False, True])
    if found is NotImplemented or not call["output_mask"][0]:
        return found
    image, grads, points = read(image), node_of(grad), node_of(grid)
    total = torch.zeros_like(image)

    def needs(box: Box) -> list[Need]:
        return [(grads, box), (points, (box[0], *box[2:], (0, len(space))))]

    for box, blocks in passes.Pass(grads.everything, needs):
        part = boxes.slices(box[:2])
        total[part] += call.functional(grad_output=blocks[0], input=image[part], grid=blocks[1])[0]
    return total, found[1]


def sample_for_cudnn(call: Call) -> Any:
    """Torch gives cuDNN the `grid_sample` that is bilinear, padded with zeros and aligned."""
    op = internals.find_op(call.name.replace("cudnn_grid_sampler", "grid_sampler_2d"))
    given = [call[name] for name in ("grad_output", "self", "grid") if name in call.arguments]
    own = Call(op, signature_of(op).bind([*given, 0, 0, True, [True, True]], {}), call.label)
    return sampling_gradients(own) if len(given) == 3 else labelled(own, "nc..,nhw.>nchw")
