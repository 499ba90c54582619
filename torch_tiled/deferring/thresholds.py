"""Above how many bytes a result is deferred: in this thread, and in the backward of what it ran."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_tiled import internals, settings
from torch_tiled.common.history import Line
from torch_tiled.tiling import limits_for

_STILL_OPEN = 2**62
_MOST_REMEMBERED = 4096


class Terms(NamedTuple):
    """What held when a result was deferred. Its blocks and its gradients keep to them."""

    threshold: int
    budget: int
    may_keep: bool  # The user has set no budget, so a result that fits may be built to save time.


@dataclass
class _Stretch:
    """Nodes of autograd, by the numbers that a thread gives them in turn."""

    start: int
    stop: int
    device: str = ""
    terms: Terms | None = None  # None until something is deferred there.


class _Thread(threading.local):
    context: _Stretch | None = None  # The outermost open `deferred()`.
    is_asking_device = False  # True while an op runs undeferred, to see if its result has room.
    # Of the op that is being handled:
    terms: Terms
    line: Line | None = None
    borrowed: list[Callable[[], Any]] | None = None  # Weak references to leaves of its operands.
    start_above: int | None = None  # If all operands are plain, only more bytes are deferred.

    @property
    def is_handling_op(self) -> bool:
        return self.borrowed is not None


thread = _Thread()
is_everywhere = False  # Under `run --defer`.
# The check must show Python every result over this, since a backward pass may want to defer it.
lowest_remembered = _STILL_OPEN
on_lowering: list[Callable[[], None]] = []
# Backward formulas start from `zeros`, and checkpoints run their ops again, with no deferred
# operand that could tell the terms of the forward pass.
_contexts: deque[_Stretch] = deque(maxlen=_MOST_REMEMBERED)
_ops: deque[_Stretch] = deque(maxlen=_MOST_REMEMBERED)


def has_deferred() -> bool:
    return lowest_remembered != _STILL_OPEN


def terms_at(threshold: int, device: torch.device) -> Terms:
    return Terms(threshold, limits_for(device).budget, settings.current().memory_budget is None)


def in_force(device: torch.device, *, is_patched: bool) -> Terms | None:
    """The strictest of the patch's terms, the context's and the forward pass's."""
    limits = limits_for(device)
    found = [terms_at(limits.defer_above, device)] if is_patched and limits.defers else []
    if thread.context or is_everywhere:
        found.append(terms_at(limits.budget, device))
    if node := internals.running_autograd_node():
        number, stretches = internals.number_of(node), (*_contexts, *_ops)
        found += [
            each.terms
            for each in stretches
            if each.terms and each.start <= number < each.stop and each.device == device.type
        ]
    return min(found, default=None)


def open_context() -> None:
    thread.context = _Stretch(internals.next_autograd_number(), _STILL_OPEN)


def close_context() -> None:
    context, thread.context = thread.context, None
    if context:
        context.stop = internals.next_autograd_number()


def remember(terms: Terms, device: torch.device) -> None:
    """For the backward of the op that autograd has just recorded, and of the context around it."""
    global lowest_remembered
    if thread.context and not thread.context.terms:
        thread.context.terms, thread.context.device = terms, device.type
        _contexts.append(thread.context)
    stop = internals.next_autograd_number()
    stretch = _Stretch(stop - 1, stop, device.type, terms)
    if not (_ops and _ops[-1] == stretch):
        _ops.append(stretch)
    if terms.threshold < lowest_remembered:
        lowest_remembered = terms.threshold
        for listener in on_lowering:
            listener()
