"""`pytest --check-replays` runs each replayed call the long way too, and compares the bits.

A tape is right only if all that it cannot see is a `tape.step`. This finds a missing one.
"""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves


def pytest_addoption(parser):
    parser.addoption("--check-replays", action="store_true", help=__doc__.splitlines()[0])


def pytest_configure(config):
    config.addinivalue_line("markers", "counts_work: --check-replays would add to what it measures")


@pytest.fixture(autouse=True)
def _checked_replays(request):
    is_wanted = request.config.getoption("--check-replays")
    if not is_wanted or request.node.get_closest_marker("counts_work"):
        yield
        return
    with checking_replays() as checked:
        yield
    request.node.user_properties.append(("replays", len(checked)))


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--check-replays"):
        reports = [each for each in terminalreporter.stats.get("", []) if each.when == "teardown"]
        count = sum(dict(each.user_properties).get("replays", 0) for each in reports)
        terminalreporter.write_line(f"{count:,} replayed calls were compared with the long way")


def forget_tapes():
    """Makes every call take the long way again."""
    from torch_tiled import settings
    from torch_tiled.ops import repeats

    settings.current().cache.pop(repeats._History, None)


class _Thread(threading.local):
    has_replayed = False
    is_checking = False


@contextlib.contextmanager
def checking_replays():
    """Yields the functions whose replays have been compared. Every first call is recorded."""
    from torch_tiled.common import tape
    from torch_tiled.ops import repeats
    from torch_tiled.tiling import statistics

    thread, checked = _Thread(), []
    replay, run_or_replay = tape.Tape.replay, repeats.run_or_replay

    def noted_replay(self, tensors):
        result = replay(self, tensors)
        thread.has_replayed = True
        return result

    def compared(function, arguments, keywords):
        if thread.is_checking:
            return function(*arguments, **keywords)
        found = run_or_replay(function, arguments, keywords)
        if thread.has_replayed:
            thread.has_replayed, thread.is_checking = False, True
            try:
                with mock.patch.dict(statistics._counts):
                    expected = function(*arguments, **keywords)
            finally:
                thread.is_checking = False
            _assert_same_bits(function, found, expected)
            checked.append(function)
        return found

    with (
        mock.patch.object(tape.Tape, "replay", noted_replay),
        mock.patch.multiple(repeats, run_or_replay=compared, _CALLS_BEFORE_RECORDING=0),
    ):
        yield checked


def _assert_same_bits(function, found, expected):
    __tracebackhide__ = True
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if _described(ours) != _described(theirs):
            pytest.fail(f"the replay of {function} gave {ours!r}, and the long way {theirs!r}")


def _described(value):
    if not isinstance(value, torch.Tensor):
        return value
    values = value.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return (
        value.shape,
        value.stride(),
        value.dtype,
        values.view(-1).view(torch.uint8).numpy().tobytes(),
    )
