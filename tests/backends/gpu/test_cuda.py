"""The CUDA path: the real binding and the real NVRTC, with a stand-in for the driver."""

import dataclasses
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.cuda import driver as statuses
from tests.support.cuda import standing_in
from tests.support.gpu import VARIANTS, name_of
from torch_tiled import quant
from torch_tiled.backends.gpu import cuda, self_check
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.backends.gpu.route import RouteWarning, all_routes

needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
CUDA_ROUTES = [name for name, route in all_routes().items() if "cuda" in route.devices]


@pytest.fixture
def driver(native_mps):
    if not simulated_mps.is_loaded():
        pytest.skip("needs the simulated device")
    with standing_in() as driver:
        yield driver


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def histogram_of_digits():
    return torch_tiled.histc((torch.arange(40_000.0) % 10).to("mps"), 10, 0, 10).cpu().tolist()


@needs_nvrtc
@pytest.mark.toolchain
@pytest.mark.parametrize(("family", "variant"), VARIANTS, ids=name_of)
def test_every_variant_compiles(family, variant):
    source = family.source(variant, cuda.PRELUDE)
    cubin = cuda.compile_cubin(source, statuses.CAPABILITY)
    names = re.findall(r"^(?:\w+_)?KERNEL\((\w+),", source, re.MULTILINE)
    assert names and all(f".text.{name}\0".encode() in cubin for name in names)


@needs_nvrtc
@pytest.mark.toolchain
@pytest.mark.parametrize("capability", [(7, 5), (12, 0)])
def test_the_prelude_suits_the_oldest_and_the_newest_gpus(capability):
    family, variant = next(each for each in VARIANTS if each[0].name == "neighbours")
    assert b".text.search_points" in cuda.compile_cubin(
        family.source(variant, cuda.PRELUDE), capability
    )


@needs_nvrtc
@pytest.mark.toolchain
def test_a_compiler_error_is_quoted_with_its_file_and_line():
    with pytest.raises(RouteError, match=r'(?s)COMPILATION.*wrong\.metal\(7\).*"missing"'):
        cuda.compile_cubin('#line 7 "wrong.metal"\nint broken = missing;', statuses.CAPABILITY)


@pytest.mark.parametrize("name", CUDA_ROUTES)
def test_a_route_passes_its_self_check(driver, native_mps, name):
    """Every fourth case, which goes round the dtypes. The Metal stand-in runs them all."""
    route = all_routes()[name]
    self_check.check(dataclasses.replace(route, cases=lambda: [*route.cases()][::4]), native_mps)
    assert driver.launches and driver.contexts == [statuses.CONTEXT]


def test_a_launch_has_whole_groups_and_torchs_stream(driver):
    driver.stream = 0x7F12_3456_7890
    assert histogram_of_digits() == [4000] * 10
    assert driver.launches == [("count_floats", (3, 1, 1), (256, 1, 1), driver.stream)]
    assert torch_tiled.stats()["histc"].route == "cuda"


def test_a_thread_on_another_device_stays_there(driver):
    driver.contexts.append(statuses.CONTEXT + 1)
    assert histogram_of_digits() == [4000] * 10 and driver.contexts == [statuses.CONTEXT + 1]


def test_a_thread_without_a_context_can_launch(driver):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(histogram_of_digits).result() == [4000] * 10
        assert pool.submit(lambda: driver.contexts).result() == [statuses.CONTEXT]
    assert len(driver.launches) == 1


@pytest.mark.parametrize(
    ("function", "status", "name"),
    [
        ("cuModuleLoadData", statuses.INVALID_IMAGE, "INVALID_IMAGE"),
        ("cuModuleGetFunction", statuses.NOT_FOUND, "NOT_FOUND"),
        ("cuLaunchKernel", statuses.OUT_OF_RESOURCES, "LAUNCH_OUT_OF_RESOURCES"),
    ],
)
def test_a_refusal_of_the_driver_ends_in_the_portable_route(driver, function, status, name):
    driver.failures[function] = status
    with pytest.warns(RouteWarning, match=f"CUDA_ERROR_{name}") as caught:
        assert histogram_of_digits() == histogram_of_digits() == [4000] * 10
    assert len(caught) == 1 and torch_tiled.stats()["histc"].route == "portable"
    assert driver.contexts == [statuses.CONTEXT] * (function == "cuLaunchKernel")


def test_a_gpu_that_nvrtc_does_not_know_takes_the_portable_route(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (99, 0))
    with pytest.warns(RouteWarning, match="INVALID_OPTION"):
        assert histogram_of_digits() == [4000] * 10


def test_a_full_gpu_is_not_held_against_the_route(driver):
    driver.failures["cuModuleLoadData"] = statuses.OUT_OF_MEMORY
    with pytest.raises(torch.OutOfMemoryError):
        histogram_of_digits()
    driver.failures.clear()
    assert histogram_of_digits() == [4000] * 10 and len(driver.launches) == 1


def test_a_radius_past_the_range_of_float32_reaches_the_kernel_as_infinity(driver, native_mps):
    points = torch.randn(5, 2).to(native_mps)
    assert torch_tiled.radius(points, points, 1e300).offsets.tolist() == [0, 5, 10, 15, 20, 25]
    assert torch_tiled.stats()["radius"].route == "cuda"


@pytest.mark.parametrize(
    ("op", "arguments", "route"),
    [
        (torch_tiled.cdist, (meta(16384, 100), meta(16384, 100)), "cuda, products"),
        (torch_tiled.cdist, (meta(16384, 100), meta(16384, 100), 1), "cuda"),
        (torch_tiled.cdist, [meta(999, 99, dtype=torch.float64)] * 2, "portable"),
        (torch_tiled.knn, (meta(100_000, 100), meta(200_000, 100), 1024), "cuda, products"),
        (torch_tiled.knn, (*[meta(999, 99, dtype=torch.float64)] * 2, 3), "portable"),
        (torch_tiled.radius, (meta(100_000, 3), meta(200_000, 3), 0.1), "cuda"),
        (torch_tiled.histc, (meta(2**33), 2048, -4, 4), "cuda"),
        (torch_tiled.quantile, (meta(2**28), 0.5), "cuda"),
        (torch_tiled.quantile, (meta(2**28, dtype=torch.float64), 0.5), "portable"),
        (quant.fake_quantize, (meta(2**33), 0.1, 0, -8, 7), "cuda"),
        (quant.to_nf4, (meta(4096, 4096),), "cuda"),
        (torch_tiled.bmm, (meta(32, 20064, 128), meta(32, 128, 20064)), "portable"),
        (torch_tiled.attention, [meta(12, 29640, 64)] * 3, "fused"),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_explain_plans_the_cuda_routes_on_any_machine(op, arguments, route):
    assert torch_tiled.explain(op, *arguments, device="cuda").route == route


def test_a_missing_binding_or_another_vendor_is_an_obstacle_and_no_fault(monkeypatch):
    cuda._binding.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert cuda.obstacle() == "it needs the package cuda-bindings"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert cuda.obstacle() == "it needs an NVIDIA GPU"


@needs_nvrtc
@pytest.mark.toolchain
def test_the_binding_is_imported_at_first_use():
    program = (
        "import sys; from torch_tiled.backends.gpu import cuda, route; route.all_routes();"
        "assert 'cuda.bindings.nvrtc' not in sys.modules; assert cuda.obstacle() is None;"
        "assert 'cuda.bindings.nvrtc' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
