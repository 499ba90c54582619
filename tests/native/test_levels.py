"""No code that was compiled for one SIMD level may be shared with another by the linker."""

import pytest

from tests.native import builds
from tests.support.toolchain import run

pytestmark = pytest.mark.toolchain


def shared_functions(objects, level):
    """Those that the linker would keep one copy of, and whose names say nothing of `level`."""
    lines = run("nm", "--defined-only", *objects).splitlines()
    symbols = [line.split(maxsplit=2) for line in lines if line.count(" ") >= 2]
    names = {name for _, kind, name in symbols if kind in "TW"}
    mangled_namespace = f"3cpu{len(level)}{level}"
    return {name for name in names if mangled_namespace not in name}


def test_levels_share_no_function():
    built = builds.build("tsan")
    objects = list(built.folder.glob(f"CMakeFiles/kernels_{built.level}.dir/**/*.o"))
    assert objects and shared_functions(objects, built.level) == set()


def test_a_standard_template_is_noticed(tmp_path):
    source = (
        "#include <algorithm>\nnamespace cpu::avx2 { void f(long* x) { std::reverse(x, x + 9); } }"
    )
    run("g++", "-x", "c++", "-std=c++20", "-c", "-", "-o", tmp_path / "f.o", stdin=source)
    assert any("reverse" in name for name in shared_functions([tmp_path / "f.o"], "avx2"))
