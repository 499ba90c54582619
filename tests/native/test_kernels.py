"""The CPU kernels and the planner under ASan, UBSan and TSan, and at SIMD levels of other CPUs."""

import functools
import re
import shutil

import pytest
import torch

from tests.native import builds, workloads
from tests.native.remote import DriverError, running_in
from tests.native.workloads import WORKLOADS, Draw
from tests.support.threads import threads
from tests.tiling import test_planner
from torch_tiled.backends.cpu.distances import Form
from torch_tiled.common import native

pytestmark = pytest.mark.toolchain

SMALL_DRAWS = {"avx512": 8, "asan": 12, "neon": 5, "tsan": 0}

build = functools.cache(builds.build)


@pytest.fixture(autouse=True)
def _three_threads():
    with threads(3):
        yield


def assert_agree(found, expected, note):
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        tolerance = scale = 0
        if theirs.is_floating_point() and theirs.numel():
            tolerance = max(torch.finfo(theirs.dtype).eps, 2e-5)
            scale = theirs.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=tolerance,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda text, number=number: f"{note}, result {number}: {text}",
        )


def compare(built, workload, draws):
    """Runs the workload here and in the driver, which takes products from a BLAS in odd draws."""
    expected = [workload(Draw(seed, large=large)) for seed, large in draws]
    with running_in(built) as driver:
        for (seed, large), results in zip(draws, expected, strict=True):
            driver.uses_blas = seed % 2 == 1
            assert_agree(workload(Draw(seed, large=large)), results, f"Draw({seed}, {large=})")
    return driver


@functools.cache
def checked(toolchain, workload):
    small = [(seed, False) for seed in range(SMALL_DRAWS[toolchain])]
    large = [(seed, True) for seed in range(2 if toolchain == "tsan" else 1)]
    return compare(build(toolchain), workload, small + large)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("toolchain", builds.TOOLCHAINS)
def test_kernels_are_clean_and_agree_with_the_extension(toolchain, workload):
    assert checked(toolchain, workload).kernels_run


def kernels_with_tensors():
    """The others only answer a question about the CPU or a size."""
    text = "".join(path.read_text() for path in (builds.CSRC / "cpu").glob("*.cpp"))
    names = re.findall(r"^TORCH_TILED_KERNEL\((\w+)\)", text, re.MULTILINE)
    return {name for name in names if re.search(rf"\b{name}\([^)]*TensorView", text)}


@pytest.mark.parametrize("toolchain", builds.TOOLCHAINS)
def test_the_workloads_reach_every_kernel(toolchain):
    drivers = [checked(toolchain, workload) for workload in WORKLOADS]
    reached = [
        each.kernels_threaded if toolchain == "tsan" else each.kernels_run for each in drivers
    ]
    kernels = kernels_with_tensors()  # For TSan, each must have run on several threads.
    assert "distances" in kernels
    assert kernels - set().union(*reached) == set()


@pytest.mark.parametrize("toolchain", ["asan", "neon"])
def test_the_planner(toolchain):
    with running_in(build(toolchain)):
        test_planner.test_keeps_every_limit_and_refuses_only_the_impossible()
        test_planner.test_walk_covers_each_element_once_in_few_shapes()
        test_planner.test_walk_does_not_overflow()


def cdist_with_fault(toolchain, plant):
    """Calls the real kernel after `plant(x1, x2, out, scratch)` has spoiled their descriptions."""
    x1, x2 = torch.randn(2000, 64), torch.randn(500, 64)
    with running_in(build(toolchain)) as driver:
        size = native.run("distances_scratch_bytes_each", Form.DIFFERENCES, 2000, 500, 64, False)
        tensors = x1, x2, torch.empty(2000, 500), torch.empty(3, size, dtype=torch.uint8)
        described = [(each.data_ptr(), *native._layout_of("distances", each)) for each in tensors]
        *operands, scratch = plant(*described)
        driver.run_kernel("distances", None, [*operands, 1.0, Form.DIFFERENCES, scratch])


def test_asan_sees_a_read_outside_a_tensor():
    def plant(x1, x2, out, scratch):  # With a negative stride, the rows lie before the buffer.
        return x1, (*x2[:3], (-1, 8)), out, scratch

    with pytest.raises(DriverError, match="heap-buffer-overflow"):
        cdist_with_fault("asan", plant)


def test_ubsan_sees_an_overflow():
    with pytest.raises(DriverError, match="signed integer overflow"), running_in(build("asan")):
        native.run("histogram_scratch_bytes", 2**62, 4, 4)


def test_tsan_sees_shared_scratch():
    def plant(x1, x2, out, scratch):
        return x1, x2, out, (*scratch[:3], (0, 1))

    with pytest.raises(DriverError, match="data race"):
        cdist_with_fault("tsan", plant)


@pytest.mark.parametrize(
    ("toolchain", "right", "wrong"),
    [("neon", "vfmaq_f32", "vfmsq_f32"), ("avx512", "(count, 0)) - 1", "(count, 0)) / 2")],
)
def test_a_fault_of_another_cpus_level_is_seen(toolchain, right, wrong, tmp_path):
    csrc = shutil.copytree(builds.CSRC, tmp_path / "csrc")
    for source in (csrc / "cpu").glob("*.cpp"):
        if source.name != "products.cpp":
            source.unlink()
    header = csrc / "cpu" / "simd.h"
    header.write_text(header.read_text().replace(right, wrong))
    faulty = builds.build(toolchain, csrc=csrc, folder=tmp_path / "build")
    with pytest.raises(AssertionError, match="not close"):
        compare(faulty, workloads.products, [(0, False)])
