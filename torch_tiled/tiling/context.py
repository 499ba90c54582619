"""What the current thread is in the middle of."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled import _C, internals, settings
from torch_tiled.settings import Settings
from torch_tiled.tiling.ledger import Ledger


class _State(threading.local):
    inside_op = False  # Computing one of our ops: the patch and autograd stand aside.
    settings: Settings | None = None  # The op's own, whatever other threads change meanwhile.
    taken_over: Any = None  # The `statistics.Tally` of the stock call that the patch is computing.
    showing_progress = False
    dry_run_device: torch.device | None = None  # Set by `explain`: plan, but run nothing.
    ledger: Ledger | None = None  # Set by `auto_batch`: results and scratch must fit it.


state = _State()


Context = AbstractContextManager[None]
Change = tuple[Callable[[], object], Callable[[], object]]  # How to do it, and to undo it.


def scope(*changes: Change) -> Context:
    """Makes the changes for a block. Ctrl-C can skip no step that is not a Python function."""
    setup, teardown = zip(*changes, strict=True)
    return _C.Scope(setup, teardown[::-1])


def flag(name: str, value: Any = True) -> Change:
    return partial(setattr, state, name, value), partial(setattr, state, name, getattr(state, name))


def flagged(name: str, value: Any = True) -> Context:
    return scope(flag(name, value))


def plain_ops(*changes: Change) -> Context:
    """A context without autograd or autocast, in which the settings stay as they are."""
    no_autocast, set_grad = internals.without_autocast(), internals.set_grad_enabled
    return scope(
        (no_autocast.__enter__, partial(no_autocast.__exit__, None, None, None)),
        (partial(set_grad, False), partial(set_grad, torch.is_grad_enabled())),
        flag("settings", state.settings or settings.current()),
        *changes,
    )


def inside_op() -> Context:
    """A context in which torch ops mean just what they say: no autograd, autocast or patch."""
    return nullcontext() if state.inside_op else plain_ops(flag("inside_op"))


def device_of(tensor: Tensor) -> torch.device:
    """The tensor's device, or the one that it stands for in a dry run of `explain`."""
    if tensor.is_meta and state.dry_run_device is not None:
        return state.dry_run_device
    return tensor.device
