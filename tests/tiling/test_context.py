import itertools
import sys

import torch

import torch_tiled
from tests.support.tiling import patched, tiny
from torch_tiled.tiling import statistics
from torch_tiled.tiling.context import state

# Python swallows what these raise while they are being finalized.
FINALIZED = ("_strike", "results", "split", "steps", "<genexpr>")


def test_an_interrupt_at_any_call_leaves_the_thread_as_it_was():
    """Python delivers a signal as a function starts, be it an `__exit__`."""
    x, product = torch.ones(2, 1), torch_tiled.auto_batch(lambda x, batch_size: x @ x.T)

    def interrupt(frame, event, argument):
        is_ours = frame.f_globals["__name__"].startswith(("torch_tiled", "contextlib"))
        if is_ours and frame.f_code.co_name not in FINALIZED and next(calls) == fatal:
            raise KeyboardInterrupt

    tracer = sys.gettrace()
    with patched("cpu"), tiny("cpu", 3), torch.autocast("cpu", torch.float16):
        product(x)
        for fatal in itertools.count():
            calls = itertools.count()
            sys.settrace(interrupt)
            try:
                product(x)
                break
            except KeyboardInterrupt:
                assert not (state.inside_op or state.taken_over or state.ledger), fatal
                assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
                assert not torch._C._len_torch_dispatch_stack()
            finally:
                sys.settrace(tracer)
    assert fatal > 100


def test_an_abandoned_iterator_may_be_collected_while_stats_are_counted():
    tiles = torch_tiled.iter_bmm(torch.ones(1, 2, 2), torch.ones(1, 2, 2))
    next(tiles)
    torch_tiled.stats(reset=True)
    with statistics._lock:
        assert statistics._lock.acquire(blocking=False)  # Fail here, rather than hang below.
        statistics._lock.release()
        del tiles
    assert torch_tiled.stats()["iter_bmm"].calls == 1
