"""Forces tiling, and checks that it happened."""

import contextlib
import dataclasses
import gc
from unittest import mock

import pytest

import torch_tiled
from tests.support import simulated_mps
from tests.support.simulated_mps.state import state
from torch_tiled import internals
from torch_tiled.tiling import devices, limits


def tiny(device, max_elements, max_inner=None):
    """Small limits for torch_tiled, which the simulated device also enforces."""
    if str(device).startswith("mps") and simulated_mps.is_loaded():
        return simulated_mps.tiny(max_elements, max_inner)
    return torch_tiled.config(max_elements=max_elements, max_inner=max_inner)


@contextlib.contextmanager
def playing(torch=None, macos=None):
    """Another torch or macOS, for the simulated device and for torch_tiled alike."""

    def facts_for(device):
        facts = devices.facts_for(device)
        return dataclasses.replace(facts, macos=macos) if device.type == "mps" else facts

    def look_again():
        torch_tiled.config()  # Empties the cache of limits.
        torch_tiled.patch("mps", ops=[])

    with simulated_mps.playing(torch, macos), contextlib.ExitStack() as stack:
        stack.callback(look_again)
        version = simulated_mps.played().torch
        stack.enter_context(mock.patch.object(internals, "TORCH_VERSION", version))
        stack.enter_context(mock.patch.object(limits, "facts_for", facts_for))
        look_again()
        yield


@contextlib.contextmanager
def small_mac(**sizes):
    """A simulated device with less memory, which torch_tiled sees as it would at its start."""

    def look_again():
        devices.facts_for.cache_clear()
        torch_tiled.config()

    gc.collect()  # Or what earlier tests left would count against the limits.
    try:
        # On a Mac the Objective-C++ tells the largest buffer, also where an old torch does not.
        told = mock.patch.object(internals, "largest_mps_buffer", lambda: state().max_buffer_bytes)
        with simulated_mps.limits(**sizes), told:
            look_again()
            yield
    finally:
        look_again()


def skip_without_mps_kernel(device, op):
    """For ops that torch 2.13 has on MPS, and torch 2.10 has not."""
    if device.type == "mps" and internals.TORCH_VERSION < (2, 13):
        pytest.skip(f"this torch may have no {op} on MPS")


@contextlib.contextmanager
def expect_tiling(*ops):
    """Fails unless the block cuts a call of each of `ops` into several tiles."""
    before = torch_tiled.stats()
    yield
    after = torch_tiled.stats()
    for op in ops:
        earlier = before[op].calls_tiled if op in before else 0
        assert op in after and after[op].calls_tiled > earlier, f"{op} was not tiled:\n{after}"


@contextlib.contextmanager
def patched(device, ops=None):
    """Patches `device` for the block. The import has patched mps already."""
    is_new = not torch_tiled.is_patched(device)
    if is_new:
        torch_tiled.patch(device, ops=ops)
    try:
        yield
    finally:
        if is_new:
            torch_tiled.unpatch(device)


@contextlib.contextmanager
def unpatched(ops=None):
    """Gives `ops` on mps back to torch for the block."""
    torch_tiled.unpatch("mps", ops=ops)
    try:
        yield
    finally:
        torch_tiled.patch("mps", ops=ops)
