import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import simulated_mps
from tests.support.simulated_mps.launches import NEEDS_64_BITS, TOO_LARGE

# Before any test imports torch_tiled, so that the bare import finds the device and patches it.
simulated_mps.load()

GPU = "cuda" if torch.cuda.is_available() else "mps"
torch.backends.cudnn.allow_tf32 = False  # Tests compare convolutions with the CPU's.

pytest_plugins = ["tests.support.replays", "tests.support.simd"]

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def _same_start_for_every_test():
    torch.manual_seed(0)
    yield
    if simulated_mps.is_loaded():
        simulated_mps.fail_allocation(0)
        simulated_mps.fail_kernel(0)
        simulated_mps.forget_violations()


@pytest.fixture
def mps():
    """The real device on a Mac, and the simulated one elsewhere. Native routes are off on both."""
    device = torch.device("mps", 0)
    if simulated_mps.is_loaded():
        yield device
        return
    from tests.support import native_routes

    try:
        torch.empty(1, device=device)
    except RuntimeError:  # Some virtual machines show a GPU that cannot allocate.
        pytest.skip("this machine has no usable mps device")
    with native_routes.switched_off():
        yield device


@pytest.fixture
def native_mps(mps):
    """`mps` with its native routes on. A route that gets switched off fails the test.

    On the simulated device Metal kernels run under sanitizers, which makes it a `toolchain` test.
    """
    from tests.support import native_routes

    with native_routes.switched_on():
        yield mps


@pytest.fixture
def gpu(request):
    """`cuda` if the machine has it, and otherwise `mps`."""
    return torch.device("cuda", 0) if GPU == "cuda" else request.getfixturevalue("mps")


@pytest.fixture
def native_gpu(gpu, request):
    """`gpu` with its native routes on, which on CUDA they always are."""
    return gpu if gpu.type == "cuda" else request.getfixturevalue("native_mps")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"native_mps", "native_gpu"} & {*item.fixturenames} and simulated_mps.is_loaded():
            item.add_marker(pytest.mark.toolchain)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """Runs a test on the CPU and on the GPU."""
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(autouse=True)
def _no_retry_after_a_violation(monkeypatch):
    """The executor would hide an oversize tensor, by trying again with smaller tiles."""
    from torch_tiled.tiling import executor

    is_too_big = executor.is_too_big

    def may_retry(error):
        return is_too_big(error) and not (TOO_LARGE in str(error) or NEEDS_64_BITS in str(error))

    monkeypatch.setattr(executor, "is_too_big", may_retry)


@pytest.fixture(autouse=True)
def _no_tapes_of_earlier_tests():
    """A tape would skip whatever a test has planted since it was recorded."""
    from tests.support.replays import forget_tapes

    forget_tapes()


@pytest.fixture(autouse=True)
def _no_thresholds_of_earlier_tests():
    """The check would go on showing Python every result over the lowest of them."""
    yield
    import torch_tiled
    from torch_tiled.deferring import thresholds

    if thresholds.has_deferred():
        thresholds.lowest_remembered = thresholds._STILL_OPEN
        thresholds._contexts.clear()
        thresholds._ops.clear()
        torch_tiled.config()
