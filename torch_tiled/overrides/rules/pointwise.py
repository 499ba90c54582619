"""Ops in which each element of the result depends on the same element of each input."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_tiled.errors import NoTileFits
from torch_tiled.overrides.rules.shared import apply
from torch_tiled.tiling import Tile, device_of, layout, limits_for
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import Nest, loops


def _in_order_of(result: Tensor) -> Callable[[Tensor], Tensor]:
    """Permutes tensors so that the result's tiles are dense. A scalar stays one, for promotion."""
    order = layout.storage_order(result)
    return lambda t: t[(None,) * (len(order) - t.dim())].permute(order) if t.dim() else t


def each(call: Call, *, reads_self: bool = True, counts_bytes: bool = False) -> None:
    results, signature = call.results, call.signature
    is_constant = call.name in ("fill", "zero")  # Torch lets these write an element many times.
    results = [layout.unexpanded(results[0])] if is_constant else results
    view = _in_order_of(results[0])
    nest = Nest(call.device, loops(view(results[0]).shape))
    inputs = {
        name: nest.read(view(value))
        for name, value in call.inputs_that_are_tensors.items()
        if (value.dim() or device_of(value) == call.device) and name not in signature.destinations
    }
    is_update = reads_self and signature.is_in_place
    declare = nest.update if is_update else partial(nest.write, may_overlap_itself=is_constant)
    outputs = [declare(view(result)) for result in results]
    for output in outputs:
        nest.allocates(output, dtype=torch.float32)  # A graph's intermediates, or a copy.
    if counts_bytes:
        widest = max(each.tensor.itemsize for each in (*inputs.values(), *outputs))
        nest.allocates(outputs[0], dtype=torch.uint8, times=widest)
        for operand in (*inputs.values(), *outputs):
            operand.contiguous = True

    def kernel(tile: Tile) -> None:
        tiles = {name: tile.read(operand) for name, operand in inputs.items()}
        call.compute_into([(tile.update if is_update else tile.write)(o) for o in outputs], **tiles)

    if results[0].numel():
        nest.run(kernel, passes=4)


fill = partial(each, reads_self=False)  # For an op that overwrites `self` without reading it.
under_2_gib = partial(each, counts_bytes=True)  # For a kernel that counts bytes in 32 bits.


def if_tagged(call: Call) -> None:
    if torch.Tag.pointwise not in call.op.tags:
        raise NoTileFits("it is newer than torch_tiled's table")
    each(call)


def each_parameter(call: Call) -> None:
    """For fused optimizers, which take lists with an entry for each parameter."""
    lists = {name: x for name, x in call.arguments.items() if isinstance(x, list) and x}
    most = limits_for(call.device).max_elements
    small = []
    for index, tensors in enumerate(zip(*lists.values(), strict=True)):
        if max(max(tensor.numel(), layout.span(tensor)) for tensor in tensors) > most:
            _update_parameter(call, dict(zip(lists, tensors, strict=True)))
        else:
            small.append(index)
    if small:
        call.stock(**{name: [tensors[i] for i in small] for name, tensors in lists.items()})


def _update_parameter(call: Call, tensors: dict[str, Tensor]) -> None:
    view = _in_order_of(tensors["self"])
    nest = Nest(call.device, loops(view(tensors["self"]).shape))
    written = {n: nest.update(view(t)) for n, t in tensors.items() if n in call.signature.written}

    def kernel(tile: Tile) -> None:
        tiles = tensors | {name: tile.update(operand) for name, operand in written.items()}
        call.stock(**{name: [values] for name, values in tiles.items()})

    nest.run(kernel, passes=10)


def log_sigmoid(call: Call) -> Sequence[Tensor]:
    x = call["self"]
    result = apply(torch.nn.functional.logsigmoid, [x], call.allocate(x))
    # The second result is what the CPU's gradient reads.
    return result, apply(lambda x: x.abs().neg_().exp_(), [x], call.allocate(x))


def log_sigmoid_gradient(call: Call) -> Tensor:
    grad, x, _ = call.inputs
    return apply(lambda grad, x: x.neg().sigmoid_().mul_(grad), [grad, x], call.allocate(x))


def glu(call: Call) -> None:
    x, dim = call.inputs
    (result,) = call.results
    apply(lambda value, gate: gate.sigmoid().mul_(value), x.tensor_split(2, dim), result)


def glu_gradient(call: Call) -> Tensor:
    grad, x, dim = call.inputs
    result = call.allocate(x)
    (value, gate), (of_value, of_gate) = x.tensor_split(2, dim), result.tensor_split(2, dim)

    def by_gate(grad: Tensor, value: Tensor, gate: Tensor) -> Tensor:
        opening = gate.sigmoid()
        return (1 - opening).mul_(opening).mul_(value).mul_(grad)

    apply(lambda grad, gate: gate.sigmoid().mul_(grad), [grad, gate], of_value)
    apply(by_gate, [grad, value, gate], of_gate)
    return result
