"""What the patch costs calls that are safe anyway. Always on the CPU, where it shows most."""

import contextlib
from collections.abc import Iterator

import torch

from torch_tiled.overrides.families import OVERRIDES
from torch_tiled.overrides.registry import Switch, install

from .case import Case, Options, Peer, close


def cases(options: Options) -> Iterator[Case]:
    yield Case(
        "small patched bmm 2x4x4x4",
        lambda: [torch.randn(2, 4, 4), torch.randn(2, 4, 4)],
        torch.bmm,
        [Peer("torch", torch.bmm, max_added_seconds=4e-6)],
        check=close(rtol=0, atol=0),
        context=_patched,
    )
    batch = 8 * options.scale
    yield Case(
        f"patched training step, 4-layer transformer, {batch}x128x256",
        lambda: [_transformer(), torch.randn(batch, 128, 256)],
        _gradients,
        [Peer("torch", _gradients, floor=0.98)],
        check=close(rtol=0, atol=0),
        context=_patched,
    )


def _transformer() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 4)


def _gradients(model: torch.nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(model(batch).square().mean(), list(model.parameters()))


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    """As `patch("cpu")`, but it leaves nothing behind.

    After `unpatch` calls still pass through Python, which would slow the peer too. Removing the
    kernels is safe here, since no other thread is calling them.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        for entry in OVERRIDES:
            if "cpu" in entry.devices:
                install(entry, "cpu", Switch(on=True), library)
        yield
    finally:
        library._destroy()
