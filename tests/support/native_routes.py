"""Gives the simulated device what the native routes need: Metal, and Apple's matrix product."""

import contextlib
import warnings
from unittest.mock import patch

import torch

from tests.support import simulated_mps
from tests.support.gpu import forget_kernels
from tests.support.macos import product
from tests.support.metal import compile_shader
from torch_tiled import _C
from torch_tiled.backends.gpu import verdicts
from torch_tiled.backends.gpu.route import RouteWarning, all_routes


@contextlib.contextmanager
def stand_ins():
    """Puts them where a Mac has the real things, and starts with no verdict known."""
    replacements = [
        (torch._C, "_mps_compileShader", compile_shader),
        (_C.mps, "objcxx", "built"),
        (_C.mps, "device_facts", lambda: None),
        (_C.mps, "can_multiply", lambda: True),
        (_C.mps, "multiply", product.multiply),
        (verdicts, "_known", {}),
    ]
    with contextlib.ExitStack() as restore:
        for target, name, value in replacements:
            restore.enter_context(patch.object(target, name, value, create=True))
        restore.callback(forget_kernels)
        yield


@contextlib.contextmanager
def switched_on():
    """On the simulated device the routes count as passed: test_self_check.py checks each once."""
    with contextlib.ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", RouteWarning)
        if simulated_mps.is_loaded():
            restore.enter_context(stand_ins())
            verdicts._known.update(dict.fromkeys(_on_mps(), verdicts._PASSED))
        else:
            restore.enter_context(patch.object(verdicts, "_known", {}))
        yield


def _on_mps():
    return [("mps", name) for name in all_routes()]


def switched_off():
    """Makes a Mac take the routes that the simulated device takes, so that tests hold on both."""
    verdict = verdicts.Verdict("unavailable", "switched off by the tests")
    return patch.object(verdicts, "_known", dict.fromkeys(_on_mps(), verdict))
