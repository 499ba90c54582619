"""An op whose result at an index depends on its operands at that index alone."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring.graph import boxes, views
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Need, NewBlock, Node
from torch_tiled.internals import OpOverload
from torch_tiled.tiling import layout
from torch_tiled.tiling.call import form_of, signature_of

# On the CPU most kernels finish each row, and each thread's share, with scalar code that rounds
# otherwise than their vector code. These ops are exact in both, or have no scalar code.
_SAME_IN_EVERY_LANE = frozenset(
    """_to_copy abs add ceil clamp clamp_max clamp_min cos div erf exp floor log masked_fill maximum
    minimum mul neg reciprocal relu rsub sgn sign sin sqrt sub tanh threshold_backward trunc
    where""".split()  # noqa: SIM905
)
_CONTINUOUS = frozenset(
    """_to_copy abs add clamp clamp_max clamp_min cos div exp log masked_fill maximum minimum mul
    neg pow relu rsub sigmoid sqrt sub tanh where""".split()  # noqa: SIM905
)
_LANES = 128  # Two of the widest vectors of the narrowest floats, twice.
_LEAST_FOR_A_THREAD = 32768
SHORT_ROW = 8  # As the coordinates of a point are.


class Pointwise(Node):
    """`arguments` are those of `op` by their names, with nodes for tensors."""

    def __init__(
        self,
        op: OpOverload,
        arguments: dict[str, Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.op, self.arguments = op, arguments
        self.name = internals.name_of(op).partition(".")[0]
        self._operand_names = [name for name, each in arguments.items() if isinstance(each, Node)]
        super().__init__(shape, dtype, device, *map(arguments.get, self._operand_names))  # type: ignore[arg-type]
        into = form_of(op, with_outs=True)
        has_out = into is not None and internals.has_kernel(into, device.type.upper())
        self._into = into if has_out and len(signature_of(into).outs) == 1 else None
        self._has_out = self._into is not None or self.name == "_to_copy"
        is_exact = self.name in _SAME_IN_EVERY_LANE and arguments.get("alpha", 1) == 1
        is_exact |= self.name == "pow" and arguments.get("exponent") in (1, 2)
        is_rounded = dtype.is_complex or (dtype.is_floating_point and not is_exact)
        self._needs_full_vectors = is_rounded and device.type == "cpu"
        self.cost = 3 if is_rounded else 1

    def needs(self, box: Box) -> list[Need]:
        return [(each, boxes.broadcast_from(box, each.shape)) for each in self.operands]

    @property
    def formula(self) -> Node | None:
        """The square of a distance needs no root."""
        if self.name != "pow" or self.arguments.get("exponent") != 2:
            return None
        source, affine = views.identity_of(self.operands[0])
        name, given = opened(source.formula) if source.formula and not source.kept else ("", {})
        if name != "sqrt":
            return None
        return views.strided(given["self"], affine) if affine else given["self"]

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        lengths = shape = boxes.lengths(box)
        if any(0 in block.stride() for block in blocks):  # What is constant is computed once.
            blocks = [layout.unexpanded(each) if 0 in each.stride() else each for each in blocks]
            shape = [1] * len(lengths)
            for block in blocks:
                for dim, length in enumerate(block.shape, len(shape) - block.dim()):
                    shape[dim] = max(shape[dim], length)
        order = self._order_for(shape, blocks)
        if order is None:  # One coordinate of each point can then be read by whole vectors.
            small = math.prod(shape) // _LANES
            blocks = [each.contiguous() if each.numel() <= small else each for each in blocks]
        if self._needs_full_vectors:
            result = self._on_full_vectors(shape, order, blocks, new)
        else:
            result = self._apply(blocks, self._out_for(shape, order, blocks, new))
        return result if shape == lengths else result.expand(lengths)

    def _out_for(
        self, shape: list[int], order: list[int] | None, blocks: list[Tensor], new: NewBlock
    ) -> Tensor | None:
        if order is not None or not self._has_out:
            return laid_out(new, shape, self.dtype, order) if self._has_out else None
        return new(shape, self.dtype, *(each for each in blocks if [*each.shape] == shape))

    def elements(self, coordinates: Sequence[Tensor]) -> Tensor | None:
        found, is_floored = [], self.arguments.get("rounding_mode")
        is_continuous = self.name in _CONTINUOUS and self.rounds and not is_floored
        computed = [each for each in self.operands if views.values_of(each) is None]
        if not is_continuous and any(each.rounds for each in computed):
            return None  # Off the grid an operand has other last bits, which could flip a mask.
        for each in self.operands:
            own = zip(coordinates[len(coordinates) - len(each.shape) :], each.shape, strict=True)
            found.append(each.elements([index * (length > 1) for index, length in own]))
            if found[-1] is None:
                return None
        return self._apply(found, None).expand(coordinates[0].shape)

    def _apply(self, blocks: Sequence[Any], out: Tensor | None) -> Tensor:
        given = self.arguments | dict(zip(self._operand_names, blocks, strict=True))
        if self.name == "_to_copy" and out is not None:
            return out.copy_(blocks[0])
        op = self.op if out is None or self._into is None else self._into
        signature = signature_of(op)
        if op is not self.op:
            given[signature.outs[0]] = out
        result = signature.call(internals.entry_of(op), given)
        return result[0] if isinstance(result, tuple) else result

    @staticmethod
    def _order_for(shape: list[int], blocks: list[Tensor]) -> list[int] | None:
        """That of a full operand in memory. A few coordinates are never the innermost loop."""
        for block in blocks:
            if [*block.shape] == shape:
                return None if block.is_contiguous() else layout.storage_order(block)
        if len(shape) > 1 and 1 < shape[-1] <= SHORT_ROW:
            return [len(shape) - 1, *range(len(shape) - 1)]
        return None

    def _on_full_vectors(
        self, shape: list[int], order: list[int] | None, blocks: list[Tensor], new: NewBlock
    ) -> Tensor:
        """Runs the op on flat tensors that leave no element to scalar code."""
        count = math.prod(shape)
        threads = min(torch.get_num_threads(), 1 + count // _LEAST_FOR_A_THREAD)
        padded = count + -count % (_LANES * math.lcm(threads, max(threads - 1, 1)))

        def shaped(flat: Tensor) -> Tensor:
            return laid_out(lambda lengths, _: flat[:count].view(lengths), shape, None, order)

        def flattened(block: Tensor) -> Tensor:
            if not block.dim():
                return block
            if padded == count == block.numel() and block.dim() == len(shape):
                stored = block if order is None else block.permute(order)
                if stored.is_contiguous():
                    return stored.view(-1)
            flat = new([padded], block.dtype)
            shaped(flat).copy_(block)
            flat[count:] = flat[0]  # A value that the op is known to take.
            return flat

        if not shape:
            return self._apply(blocks, None)
        flats = [*map(flattened, blocks)]
        return shaped(self._apply(flats, new([padded], self.dtype) if self._has_out else None))


def applied(overload: str, first: Node, **others: Any) -> Node:
    """The op on nodes that broadcast, for a result of the first one's dtype."""
    shapes = [each.shape for each in (first, *others.values()) if isinstance(each, Node)]
    shape = [*map(max, zip_longest(*(each[::-1] for each in shapes), fillvalue=1))][::-1]
    dtype = torch.bool if overload.startswith(("eq.", "ne.")) else others.get("dtype", first.dtype)
    arguments = {"self": first, **others}
    return Pointwise(internals.find_op(overload), arguments, shape, dtype, first.device)


def opened(node: Node) -> tuple[str, dict[str, Any]]:
    """The op and the arguments of a pointwise node, or of a view of one, in the view's shape."""
    source, affine = views.identity_of(node)
    if not isinstance(source, Pointwise):
        return "", {}

    def in_view(each: Any) -> Any:
        if not (isinstance(each, Node) and each.shape):
            return each
        each = views.expanded(each, source.shape)
        return views.strided(each, affine) if affine else each

    return source.name, {name: in_view(each) for name, each in source.arguments.items()}


def laid_out(new: NewBlock, shape: list[int], dtype: Any, order: list[int] | None) -> Tensor:
    if order is None:
        return new(shape, dtype)
    return new([shape[dim] for dim in order], dtype).permute(layout.inverse(order))
