"""The formula for any block of a deferred result.

Each leaf of a formula is a tensor that broadcasts against the result, with one more dimension at
its end. A block of the result is the formula applied to that same block of each leaf. For `a @ b`
the leaves have the shapes (rows, 1, inner) and (1, columns, inner).
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.ops import checks
from torch_tiled.tiling import layout, limits_for

_PASS_COST = 100  # One pass over a block, in multiply-adds for each element.


@dataclass(eq=False)
class Leaf:
    tensor: Tensor
    requires_grad: bool
    has_vectors: bool = False  # Otherwise the last dimension has length 1, and steps never see it.


@dataclass(eq=False)
class Step:
    compute: Callable[..., Tensor]  # From the blocks of the operands.
    operands: Sequence["Step | Leaf"]
    requires_grad: bool
    cost: int = _PASS_COST


Node = Step | Leaf


@dataclass(frozen=True, eq=False)
class Recipe:
    root: Node
    shape: tuple[int, ...]
    order: tuple[int, ...]  # Of the dimensions in memory, had stock torch built it.
    dtype: torch.dtype
    device: torch.device
    # What it was deferred under. That fixes the blocks, so that every pass computes the same bits.
    budget: int

    @property
    def requires_grad(self) -> bool:
        return self.root.requires_grad

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def nodes(self) -> list[Node]:
        """Each once, and after its operands."""
        done: dict[Node, None] = {}
        pending = [self.root]
        while pending:
            node = pending[-1]
            waiting = [each for each in getattr(node, "operands", ()) if each not in done]
            if waiting:
                pending += waiting
            else:
                done[pending.pop()] = None
        return list(done)

    def leaves(self) -> list[Leaf]:
        return [node for node in self.nodes() if isinstance(node, Leaf)]

    def with_tensors(self, tensors: Sequence[Any], **changes: Any) -> "Recipe":
        """The same formula over other tensors, in the order of `leaves`."""
        given = iter(tensors)
        twins: dict[Node, Node] = {}
        for node in self.nodes():
            if isinstance(node, Leaf):
                twins[node] = replace(node, tensor=next(given))
            else:
                twins[node] = replace(node, operands=[twins[each] for each in node.operands])
        return replace(self, root=twins[self.root], **changes)

    def laid_out(self, order: Sequence[int]) -> "Recipe":
        return replace(self, order=tuple(order))

    def detached(self) -> "Recipe":
        if not self.requires_grad:
            return self
        return replace(self, root=Step(Tensor.detach, [self.root], requires_grad=False, cost=0))

    def then(
        self,
        compute: Callable[..., Tensor],
        *others: "Recipe | Tensor",
        dtype: torch.dtype | None = None,
    ) -> "Recipe":
        """A pointwise function of this and of others that broadcast against it."""
        return replace(self, dtype=dtype or self.dtype).combining(compute, self, *others)

    def combining(self, compute: Callable[..., Tensor], *operands: "Recipe | Tensor") -> "Recipe":
        """A pointwise function of the operands, with the shape and dtype of this."""
        nodes, dtype = [node_of(each, self.device) for each in operands], self.dtype
        is_smooth = dtype.is_floating_point or dtype.is_complex
        step = Step(compute, nodes, is_smooth and any(node.requires_grad for node in nodes))
        return replace(self, root=step)

    def to(self, dtype: torch.dtype) -> "Recipe":
        return self if dtype == self.dtype else self.then(lambda x: x.to(dtype), dtype=dtype)

    def positions(self, dim: int) -> Tensor:
        """The index along `dim`, in a shape that broadcasts against the result."""
        count = self.shape[dim]
        return torch.arange(count, device=self.device).view(count, *[1] * len(self.shape[dim:][1:]))


def evaluator(recipe: Recipe) -> Callable[[Mapping[Leaf, Tensor]], Tensor]:
    """A function from the blocks of the leaves to that of the result, which may be broadcast."""
    steps = [node for node in recipe.nodes() if isinstance(node, Step)]
    last_use = {operand: step for step in steps for operand in step.operands}

    def evaluate(blocks: Mapping[Leaf, Tensor]) -> Tensor:
        values: dict[Node, Tensor] = {
            leaf: block if leaf.has_vectors else block.squeeze(-1) for leaf, block in blocks.items()
        }
        for step in steps:
            values[step] = step.compute(*[values[each] for each in step.operands])
            for each in step.operands:
                if last_use[each] is step:
                    values.pop(each, None)
        return values[recipe.root]

    return evaluate


def broadcast_shape(op: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple(reduce(lambda first, second: checks.broadcast(op, first, second), shapes))


def is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary tensor with values, as a leaf must be."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


@contextmanager
def recording(enabled: bool = True) -> Iterator[None]:
    """Makes ordinary tensors, since a result may outlive `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def node_of(operand: Recipe | Tensor, device: torch.device) -> Node:
    if isinstance(operand, Recipe):
        return operand.root
    if operand.device != device:  # A number on the host, which may be too wide for the device.
        is_too_wide = device.type == "mps" and operand.dtype == torch.float64
        operand = operand.to(device, torch.float32 if is_too_wide else operand.dtype)
    return leaf_of(operand.unsqueeze(-1))


def leaf_of(tensor: Tensor, *, has_vectors: bool = False) -> Leaf:
    """It keeps the values that the tensor has now. No counter would see every later write."""
    requires_grad = tensor.requires_grad and torch.is_grad_enabled()
    if not (requires_grad or has_vectors):
        tensor = layout.unexpanded(tensor)
    with recording(requires_grad):
        if _is_worth_sharing(tensor):
            with suppress(RuntimeError):  # Torch refuses the memory of some allocators.
                return Leaf(internals.copy_on_write(tensor), requires_grad, has_vectors)
        return Leaf(tensor.clone(), requires_grad, has_vectors)


def _is_worth_sharing(tensor: Tensor) -> bool:
    """Memory that NumPy, a file or another process can write cannot be copied on write."""
    if tensor.is_mps or tensor.is_inference() or tensor.nbytes <= limits_for(tensor.device).budget:
        return False
    storage = tensor.untyped_storage()
    is_most_of_it = 2 * tensor.nbytes > storage.nbytes()
    return is_most_of_it and storage.resizable() and not (tensor.is_cpu and storage.is_shared())
