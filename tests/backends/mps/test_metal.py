"""The loader, and the checks that every file in csrc/metal must pass."""

import re
import sys
from unittest.mock import Mock

import pytest
import torch

from tests.support.metal import checks
from tests.support.toolchain import ROOT, run
from torch_tiled.backends.gpu import metal
from torch_tiled.backends.gpu.route import RouteError

KERNEL_FILES = [
    path.stem
    for path in sorted(metal.SOURCES.glob("*.metal"))
    if re.search(r"^kernel\b", path.read_text(), re.MULTILINE)
]


@pytest.mark.toolchain
@pytest.mark.parametrize("dtype", metal.FLOAT_DTYPES)
@pytest.mark.parametrize("family", KERNEL_FILES)
def test_text_and_address_spaces(family, dtype):
    """A file gives its macros defaults, with #ifndef. Other variants are checked as they run."""
    text = checks.preprocess(metal.source(family, SCALAR=dtype))
    checks.check_text(text)
    checks.check_address_spaces(text)


def test_source_has_macros_first_and_each_include_once(tmp_path, monkeypatch):
    (tmp_path / "a.metal").write_text('#include "b.metal"\n#include "b.metal"\nfrom_a\n')
    (tmp_path / "b.metal").write_text("from_b\n")
    monkeypatch.setattr(metal, "SOURCES", tmp_path)
    lines = metal.source("a", SCALAR=torch.bfloat16, SORTED=True).splitlines()
    assert [line for line in lines if not line.startswith("#line")] == [
        "#include <metal_stdlib>",
        "#define SCALAR bfloat",
        "#define SORTED 1",
        "from_b",
        "from_a",
    ]


def test_launches_are_whole_groups_that_metal_can_count():
    function = Mock(thread_execution_width=32, max_threads_per_threadgroup=256)
    launch = metal.Kernel(function)
    launch(7, groups=(3, 2), group_size=(16, 8))
    launch(7, groups=0, group_size=64)
    with pytest.raises(ValueError, match="too large"):
        launch(7, groups=2**24, group_size=256)
    with pytest.raises(RouteError, match="256 threads"):
        launch(7, groups=1, group_size=512)
    function.assert_called_once_with(7, threads=[48, 16], group_size=(16, 8))


def test_a_gpu_with_wider_simd_groups_is_refused():
    with pytest.raises(RouteError, match="64 lanes"):
        metal.Kernel(Mock(thread_execution_width=64))


@pytest.mark.toolchain
def test_a_wheel_ships_every_source(tmp_path):
    steps = ["egg_info", "--egg-base", tmp_path, "build_py", "--build-lib", tmp_path]
    run(sys.executable, "setup.py", *steps, cwd=ROOT)
    shipped = {path.name for path in (tmp_path / "torch_tiled" / "metal").iterdir()}
    assert shipped == {path.name for path in metal.SOURCES.iterdir()} > {"common.metal"}
