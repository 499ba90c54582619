"""The native module builds for Apple silicon, and names only API that Apple has."""

import shutil

import pytest

from tests.support.macos import cross_build, selectors
from tests.support.toolchain import CACHE, ROOT, ToolError, run

pytestmark = pytest.mark.toolchain

OBJECTIVE_CXX = sorted((ROOT / "csrc" / "mps").glob("*.mm"))
# One folder for every run, so that zig's cache knows the files.
BUILD = CACHE / "macos-module"


@pytest.fixture
def altered_headers(tmp_path):
    def alter(framework, right, wrong):
        include = shutil.copytree(cross_build.INCLUDE, tmp_path / "include")
        header = include / framework / f"{framework}.h"
        assert right in header.read_text()
        header.write_text(header.read_text().replace(right, wrong))
        return include

    return alter


def unresolved(symbols):
    """Python's symbols are the only ones that a module may leave to whoever loads it."""
    return [name for name, library in symbols.items() if not library and "Py" not in name[:4]]


def test_the_whole_module_compiles_and_links():
    assert "failed to build" not in cross_build.configure(BUILD)
    symbols = cross_build.imported_symbols(cross_build.build(BUILD))
    assert unresolved(symbols) == []
    assert symbols["_MTLCopyAllDevices"] == "Metal"
    assert symbols["_OBJC_CLASS_$_MPSNDArrayMatrixMultiplication"] == "MetalPerformanceShaders"


def test_a_planted_missing_symbol_is_found(tmp_path):
    source, library = tmp_path / "planted.c", tmp_path / "planted.dylib"
    source.write_text("void nowhere(void); void call(void) { nowhere(); }")
    flags = ["-shared", "-undefined", "dynamic_lookup", "-o", library]
    run(*cross_build.ZIG, "cc", *cross_build.TARGET, *flags, source)
    assert unresolved(cross_build.imported_symbols(library)) == ["_nowhere"]


def test_the_module_builds_without_objective_cxx_that_fails(altered_headers, tmp_path):
    broken = altered_headers("Metal", "maxBufferLength", "renamedByApple")
    assert "The Objective-C++ failed to build" in cross_build.configure(tmp_path / "build", broken)
    rules = (tmp_path / "build" / "build.ninja").read_text()
    assert ".mm.o" not in rules and "-framework Metal" not in rules
    assert "TORCH_TILED_OBJCXX_FAILED" in rules and "descriptors.cpp.o" in rules
    run("cmake", "--build", tmp_path / "build", "-t", "CMakeFiles/_C.dir/csrc/mps/bindings.cpp.o")


@pytest.mark.parametrize("source", OBJECTIVE_CXX, ids=lambda path: path.name)
def test_it_compiles_against_a_macos_14_sdk(source, tmp_path):
    (tmp_path / "sdk.h").write_text(cross_build.sdk_version(14))
    cross_build.compile_file(source, "-include", tmp_path / "sdk.h", output=tmp_path / "out.o")


def test_a_planted_missing_version_check_is_found(tmp_path):
    text = (ROOT / "csrc" / "mps" / "products.mm").read_text()
    planted = tmp_path / "planted.mm"
    planted.write_text(text.replace("@available(macOS 15.0, *)", "true"))
    with pytest.raises(ToolError, match=r"only available on macOS 15\.0"):
        cross_build.compile_file(planted, output=tmp_path / "out.o")


@pytest.mark.parametrize("sdk", [14, 15])
def test_declarations_match_published_metadata(sdk):
    assert selectors.disagreements(sdk=sdk) == []


@pytest.mark.parametrize(
    ("framework", "right", "wrong", "found"),
    [
        ("Metal", "waitUntilCompleted", "waitUntilComplete", "no selector waitUntilComplete"),
        ("Metal", "NSUInteger maxBufferLength", "unsigned maxBufferLength", "pyobjc has Q"),
        ("Metal", "Completed = 4", "Completed = 5", "is 4, not 5"),
        ("Metal", "MTLCopyAllDevices", "MTLCopyDevices", "no function"),
        ("MetalPerformanceShaders", "withDimension:", "andDimension:", "no selector transpose"),
    ],
)
def test_a_planted_wrong_declaration_is_found(altered_headers, framework, right, wrong, found):
    (problem,) = selectors.disagreements(altered_headers(framework, right, wrong))
    assert found in problem
