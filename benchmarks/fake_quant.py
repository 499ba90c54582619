"""Fake quantization, forward and backward. For the memory of a whole model, see qat_memory.py."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled import quant

from .case import Case, Options, Peer, close
from .fairness import also_on_small_pages

LEVELS = 0, 255


def cases(options: Options) -> Iterator[Case]:
    shape = 32 * options.scale, 64, 112, 112
    size, count = "x".join(map(str, shape)), torch.Size(shape).numel()

    def inputs(channels: int, learns: bool, memory_format: torch.memory_format) -> list[Tensor]:
        x, grad = (
            torch.randn(shape, device=options.device).contiguous(memory_format=memory_format)
            for _ in range(2)
        )
        scale, zero_point = torch.rand(channels) / 100 + 0.02, torch.full([channels], 120)
        grid = (scale, zero_point.float()) if learns else (scale, zero_point.int())
        return [grad, x.requires_grad_(), *(t.to(x.device).requires_grad_(learns) for t in grid)]

    def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, *levels: int) -> Tensor:
        return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, 1, *levels)

    plain, last = torch.contiguous_format, torch.channels_last
    kinds: list[tuple[str, Callable[..., Tensor], int | None, bool, torch.memory_format]] = [
        ("learnable", torch._fake_quantize_learnable_per_tensor_affine, None, True, plain),
        ("learnable per channel", per_channel, 1, True, plain),
        ("learnable per channel, channels last,", per_channel, 1, True, last),
        ("fixed", torch.fake_quantize_per_tensor_affine, None, False, plain),
    ]
    for name, stock, axis, learns, memory_format in kinds:
        # On MPS torch has no kernel of its own to compare with.
        is_cpu_only = options.device == "mps"
        peer = Peer("torch", _both_ways(stock), floor=3 if learns else None, cpu_only=is_cpu_only)
        yield Case(
            f"{name} fake-quant {size}, forward and backward",
            partial(inputs, 1 if axis is None else shape[axis], learns, memory_format),
            _both_ways(partial(quant.fake_quantize, axis=axis)),
            also_on_small_pages(peer) if name == "learnable" else [peer],
            check=_check,
            bytes=(20 if learns else 18) * count,
            headline="learnable fake-quant, with backward" if name == "learnable" else None,
            group=f"learnable fake-quant {size}, with backward, three kinds" if learns else None,
        )


def _both_ways(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def run(grad: Tensor, *tensors: Tensor) -> list[Tensor]:
        y = function(*tensors, *LEVELS)
        return [y.detach(), *torch.autograd.grad(y, [t for t in tensors if t.requires_grad], grad)]

    return run


def _check(ours: Any, theirs: Any) -> None:
    assert torch.equal(ours[0], theirs[0]), "the values differ"
    # At a tie on the very edge of the grid, torch's backward may clamp where its forward did not.
    strays = int((ours[1] != theirs[1]).sum())
    assert strays <= ours[1].numel() * 1e-6, f"the input's gradient differs in {strays} places"
    if strays == 0:
        close(rtol=1e-4, atol=0.05)(ours[2:], theirs[2:])
