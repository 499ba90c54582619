"""One call of a kernel, as the rules see it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .errors import violate


@dataclass
class Call:
    op: str  # the name that its functional and in-place forms share: "add" for `add_`
    schema: torch.FunctionSchema
    arguments: dict[str, Any]
    results: list[Tensor]  # before the kernel has run, the operands that it will write to

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def operands(self) -> list[Tensor]:
        return on_device(self.arguments.values())

    @property
    def tensors(self) -> list[tuple[str, Tensor]]:
        """Operands and results, each with the words by which a message names it."""
        operands = [("an operand", tensor) for tensor in self.operands]
        return operands + [("the result", tensor) for tensor in self.results]

    def takes_tensor(self, name: str) -> bool:
        """By the schema: a Python number may stand for a tensor."""
        return any(a.name == name and "Tensor" in str(a.type) for a in self.schema.arguments)

    def goes_wrong(self, why: str) -> NoReturn:
        """A Mac raises nothing here, so the words must not pass for an error of torch's."""
        violate(f"Wrong numbers or an abort on a Mac: in {self.op}, {why}")

    def raises(self, torchs_words: str, why: str) -> NoReturn:
        violate(f"{torchs_words}: in {self.op}, {why}")


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list):
            yield from tensors_in(value)


def on_device(values: Iterable[Any]) -> list[Tensor]:
    """The device's tensors among `values`, but for empty ones, which launch nothing."""
    return [tensor for tensor in tensors_in(values) if tensor.is_mps and tensor.numel()]


def is_packed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def span(tensor: Tensor) -> int:
    """The elements of storage from the tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def storage_behind(tensor: Tensor) -> int:
    """The elements from the tensor's first to the end of its storage."""
    return tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
