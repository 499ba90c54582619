import pytest

from torch_tiled.common import native


@pytest.fixture(params=native.simd_levels())
def simd_level(request):
    """Runs a test once at each SIMD level that this machine has."""
    with native.force_simd_level(request.param):
        yield request.param
