"""What the current thread is in the middle of."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_tiled.tiling.ledger import Ledger


class _State(threading.local):
    inside_op = False  # Computing one of our ops: the patch and autograd stand aside.
    via_patch = False  # The user called a stock op, and expects no progress bar.
    showing_progress = False
    rehearsal_device: torch.device | None = None  # Set by `explain`: plan, but run nothing.
    ledger: Ledger | None = None  # Set by `auto_batch`: results and scratch must fit it.


state = _State()


@contextmanager
def flagged(name: str, value: Any = True) -> Iterator[None]:
    earlier = getattr(state, name)
    try:
        setattr(state, name, value)
        yield
    finally:
        setattr(state, name, earlier)


class inside_op:
    """A context in which torch ops mean just what they say: no autograd, autocast or patch."""

    def __enter__(self) -> None:
        self._outermost = not state.inside_op
        if self._outermost:
            self._grad_was_enabled = torch.is_grad_enabled()
            self._no_autocast = torch._C._DisableAutocast()
            self._no_autocast.__enter__()
            torch._C._set_grad_enabled(False)
            state.inside_op = True

    def __exit__(self, *exception: object) -> None:
        if self._outermost:
            state.inside_op = False
            torch._C._set_grad_enabled(self._grad_was_enabled)
            self._no_autocast.__exit__(*exception)


def device_of(tensor: Tensor) -> torch.device:
    """The tensor's device, or the one that it stands for while `explain` rehearses an op."""
    if tensor.is_meta and state.rehearsal_device is not None:
        return state.rehearsal_device
    return tensor.device


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, without importing the compiler or slowing each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
