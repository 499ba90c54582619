"""Torch's own sample inputs for an op. Their import is slow, so it waits for the first use."""

import functools
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class Sample:
    """Call an op as `op(*sample.args, **sample.kwargs)`."""

    args: tuple
    kwargs: dict

    def to(self, device, *, requires_grad=False):
        """A copy on `device` whose tensors are new leaves with the same strides, where dense."""

        def move(tensor):
            moved = tensor.detach().to(device, copy=True)
            return moved.requires_grad_(requires_grad and moved.is_floating_point())

        return Sample(*tree_map_only(torch.Tensor, move, (self.args, self.kwargs)))


def samples(name, device="cpu", dtype=torch.float32, *, requires_grad=False):
    """The samples of every variant of an op, such as "bmm" or "nn.functional.linear".

    Each call gives fresh tensors with the same values.
    """
    return [sample.to(device, requires_grad=requires_grad) for sample in _on_host(name, dtype)]


@functools.cache
def _on_host(name, dtype):
    variants = [info for info in database() if info.name == name]
    if not variants:
        raise KeyError(f"torch has no OpInfo named {name!r}")
    with torch.random.fork_rng(devices=[]):
        return [
            Sample((sample.input, *sample.args), dict(sample.kwargs))
            for info in variants
            for sample in info.sample_inputs("cpu", dtype)
        ]


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    # The import freezes the flags of torch.backends, which other tests set.
    torch.backends.disable_global_flags.__globals__["__allow_nonbracketed_mutation_flag"] = True
    return op_db
