"""Stands in for csrc/mps/products.mm on the simulated device, from the same descriptors."""

import ctypes
import math

import torch


def multiply(left, right, result, element, multiplications):
    """Each buffer is a host address here. Like Apple's kernel, it sees no tensor and no stride."""
    dtype = getattr(torch, element.name)
    for step in multiplications:
        a, b = _array(left, step.left, dtype), _array(right, step.right, dtype)
        destination = _array(result, step.result, dtype)
        assert not step.result.transposed
        assert destination.shape == (*a.shape[:-1], b.shape[-1]) and a.shape[:-2] == b.shape[
            :-2
        ] != (1,)
        destination.copy_(a.float() @ b.float())


def _array(buffer, array, dtype):
    size = math.prod(array.shape) * dtype.itemsize
    assert size <= 2**30
    memory = (ctypes.c_char * size).from_address(buffer + array.byte_offset)
    packed = torch.frombuffer(memory, dtype=dtype).view(array.shape)
    return packed.mT if array.transposed else packed
