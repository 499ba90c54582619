"""Threads, forks, interrupts and failing allocations: no crash, hang, leak or wrong number."""

import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import torch_tiled
from tests.promises.table import MAX_ELEMENTS, OPS, SMALL, assert_same, for_each_op
from tests.support import simulated_mps
from tests.support.processes import run_python
from tests.support.simulated_mps.state import state as device_state
from tests.support.tiling import expect_tiling, patched, tiny
from torch_tiled.errors import is_too_big
from torch_tiled.tiling import executor
from torch_tiled.tiling.context import state


def test_many_threads_while_the_patch_and_the_settings_change():
    work = [(op, op.inputs(SMALL)) for op in OPS]
    expected = [op.expected(inputs) for op, inputs in work]
    done = threading.Event()

    def meddle():
        for limit in itertools.cycle([MAX_ELEMENTS, None, 900, MAX_ELEMENTS]):
            with torch_tiled.config(max_elements=limit), patched("cpu"):
                done.wait(0.002)
            if done.is_set():
                return

    def check(number):
        op, inputs = work[number % len(work)]
        call = op.stock if op.stock_is_patched and number // len(work) % 2 else op.call
        assert_same(op.run(inputs, call), expected[number % len(work)])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(7) as pool, expect_tiling("bmm"):
            meddler = pool.submit(meddle)
            try:
                list(pool.map(check, range(12 * len(work))))
            finally:
                done.set()
            meddler.result()
    finally:
        sys.setswitchinterval(interval)


class CheckedOps(torch.utils.data.Dataset):
    def __len__(self):
        return len(OPS)

    def __getitem__(self, number):
        op = OPS[number]
        inputs = op.inputs(SMALL)
        with torch.no_grad(), tiny("cpu", MAX_ELEMENTS), expect_tiling(op.public_name):
            assert_same(op.call(*inputs), op.stock(*inputs))
        return number


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    run_python(
        f"""
        import threading, torch, torch_tiled
        from tests.promises.test_rough_use import CheckedOps

        torch.set_num_threads(2)
        torch_tiled.cdist(torch.ones(500, 8), torch.ones(500, 8))  # Starts the thread pool.

        def take_locks():
            while not done.is_set():
                torch_tiled.stats(), torch_tiled.config(), torch_tiled.is_patched()

        done = threading.Event()
        threading.Thread(target=take_locks, daemon=True).start()
        loader = torch.utils.data.DataLoader(
            CheckedOps(), None, num_workers=2, multiprocessing_context="{start}", timeout=120
        )
        batches = iter(loader)
        done.set()
        assert list(batches) == list(range(len(loader.dataset)))
        """,
        TORCH_TILED_DEVICES="cpu",
    )


@for_each_op()
def test_an_interrupt_then_a_correct_call(op, device, monkeypatch):
    inputs = op.inputs(SMALL, device)
    after_step, steps = executor._Execution._after_step, itertools.count()

    def interrupt_the_second(execution, box):
        if next(steps) == 1:
            raise KeyboardInterrupt
        after_step(execution, box)

    monkeypatch.setattr(executor._Execution, "_after_step", interrupt_the_second)
    with tiny(device, MAX_ELEMENTS):
        with pytest.raises(KeyboardInterrupt):
            op.run(inputs)
        assert torch.is_grad_enabled() and not state.inside_op
        found = op.run(inputs)
    assert_same(found, op.expected(inputs))


def falls_to(live_bytes):
    """The device's autograd thread lets go of a pass a moment after its caller has returned."""
    deadline = time.monotonic() + 10
    while device_state().live_bytes > live_bytes and time.monotonic() < deadline:
        gc.collect()
    return device_state().live_bytes <= live_bytes


@for_each_op()
@pytest.mark.parametrize(
    ("limit", "most"),
    [
        pytest.param(MAX_ELEMENTS, 5, id="the first few"),
        pytest.param(MAX_ELEMENTS, 100, id="of many tiles", marks=pytest.mark.slow),
        pytest.param(2**20, sys.maxsize, id="all of one tile", marks=pytest.mark.slow),
    ],
)
def test_each_allocation_fails_in_turn(op, limit, most, mps):
    inputs = op.inputs(SMALL, mps)
    expected, recoveries = op.expected(inputs), 0
    with tiny(mps, limit):
        with simulated_mps.watch() as seen:
            op.run(inputs)
        gc.collect()
        live_bytes = device_state().live_bytes
        for number in range(1, min(seen.allocations, most) + 1):
            simulated_mps.fail_allocation(number)
            try:
                found = op.run(inputs)
            except RuntimeError as error:  # No smaller tile can cure the loss of a result.
                assert is_too_big(error)
                continue
            simulated_mps.fail_allocation(0)
            assert_same(found, expected)
            del found
            recoveries += 1
        op.run(inputs)  # Autograd holds what a failed pass left, until its next one.
    assert falls_to(live_bytes)
    assert recoveries or limit > MAX_ELEMENTS  # One tile may allocate nothing but its results.


@for_each_op()
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_no_tensor_waits_for_the_garbage_collector(op, backend):
    """It would hold memory for a long time, and make autograd copy a gradient."""
    op.run(op.inputs(SMALL))  # Torch's lazy imports keep the frames that set them off.
    inputs = op.inputs(SMALL)
    gc.disable()
    try:
        with torch_tiled.config(max_elements=MAX_ELEMENTS, backend=backend):
            results = op.run(inputs)
        storages = [StorageWeakRef(each.untyped_storage()) for each in (*inputs, *results)]
        del inputs, results
        assert all(each.expired() for each in storages)
    finally:
        gc.enable()
