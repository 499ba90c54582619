"""The loader, and the checks that every file in csrc/gpu must pass."""

import sys
from unittest.mock import Mock

import pytest
import torch

from tests.support.gpu import FAMILIES, name_of
from tests.support.metal import checks
from tests.support.toolchain import ROOT, run
from torch_tiled.backends.gpu import kernels, metal
from torch_tiled.backends.gpu.launching import RouteError

CPU = torch.device("cpu")


def test_every_file_is_part_of_a_family():
    lines = {line for family in FAMILIES for line in kernels.expand(f"{family.name}.metal")}
    files = [path.name for path in kernels.SOURCES.glob("*.metal")]
    assert files and [name for name in files if f'#line 1 "{name}"' not in lines] == []


@pytest.mark.toolchain
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_text_and_address_spaces(family):
    """The stand-in checks the other variants as it runs them."""
    text = checks.preprocess(family.source(next(family.variants()), metal.PRELUDE))
    checks.check_text(text)
    checks.check_address_spaces(text)


def test_source_has_the_prelude_then_the_macros_and_each_include_once(tmp_path, monkeypatch):
    (tmp_path / "a.metal").write_text('#include "b.metal"\n#include "b.metal"\nfrom_a\n')
    (tmp_path / "b.metal").write_text("from_b\n")
    (tmp_path / "prelude.h").write_text("from_prelude\n")
    monkeypatch.setattr(kernels, "SOURCES", tmp_path)
    family = kernels.Family("a", SCALAR=kernels.FLOAT_DTYPES, NORM=range(2))
    lines = family.source((torch.bfloat16, 1), "prelude.h").splitlines()
    assert [line for line in lines if not line.startswith("#line")] == [
        "from_prelude",
        "#define SCALAR bfloat",
        "#define NORM 1",
        "from_b",
        "from_a",
    ]
    with pytest.raises(ValueError, match="declares no variant"):
        family.source((torch.float64, 1), "prelude.h")


def metal_kernel(lanes=32, threads=256):
    function = Mock(thread_execution_width=lanes, max_threads_per_threadgroup=threads)
    return function, metal.Kernel(Mock(double=function), "double", CPU)


def test_launches_are_whole_groups_that_metal_can_count():
    function, launch = metal_kernel()
    launch([7], 3)
    with pytest.raises(ValueError, match="too large"):
        launch([7], 2**24)
    ((arguments, grid),) = function.call_args_list
    assert arguments[::2] == (7, 0) and grid == {"threads": 768, "group_size": 256}


@pytest.mark.parametrize(
    ("gpu", "message"), [({"lanes": 64}, "64 lanes"), ({"threads": 192}, "192")]
)
def test_a_gpu_with_other_groups_is_refused(gpu, message):
    with pytest.raises(RouteError, match=message):
        metal_kernel(**gpu)


def test_vectors_are_used_only_where_every_row_is_aligned():
    x = torch.empty(5, 12)
    assert all(map(kernels.is_aligned, [x, x[1:, 4:9], x[:1, :7], None]))
    assert not any(map(kernels.is_aligned, [x[:, 1:], x[:, ::2], x.T, x.half(), x.view(6, 10)]))


@pytest.mark.toolchain
def test_a_wheel_ships_every_source(tmp_path):
    steps = ["egg_info", "--egg-base", tmp_path, "build_py", "--build-lib", tmp_path]
    run(sys.executable, "setup.py", *steps, cwd=ROOT)
    shipped = {path.name for path in (tmp_path / "torch_tiled" / "gpu_sources").iterdir()}
    assert shipped == {path.name for path in kernels.SOURCES.iterdir()} > {"on_cuda.h"}
