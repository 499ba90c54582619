from unittest import mock

import pytest

from torch_tiled.common import native


def force_simd_level(level):
    """Runs the kernels of every thread at `level`."""
    assert level in native.simd_levels()
    return mock.patch.object(native, "simd_level", lambda: level)


@pytest.fixture(params=native.simd_levels())
def simd_level(request):
    """Runs a test once at each SIMD level that this machine has."""
    with force_simd_level(request.param):
        yield request.param
