"""The native module builds for Apple silicon, and names only API that Apple has."""

import shutil

import pytest

from tests.support.macos import cross_build, selectors
from tests.support.toolchain import ROOT, ToolError, run

pytestmark = pytest.mark.toolchain

PRODUCTS = ROOT / "csrc" / "mps" / "products.mm"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for both builds of the module, so that the second compiles only what differs."""
    return tmp_path_factory.mktemp("macos")


@pytest.fixture
def headers(folder):
    """A copy of our declarations, which a test may alter."""
    return shutil.copytree(cross_build.INCLUDE, folder / "include", dirs_exist_ok=True)


def alter(headers, framework, right, wrong):
    header = headers / framework / f"{framework}.h"
    assert right in header.read_text()
    header.write_text(header.read_text().replace(right, wrong))


def unresolved(symbols):
    """Python's symbols are the only ones that a module may leave to whoever loads it."""
    return [name for name, library in symbols.items() if not library and "Py" not in name[:4]]


def test_the_whole_module_compiles_and_links(folder, headers):
    assert "failed to build" not in cross_build.configure(folder, headers)
    symbols = cross_build.imported_symbols(cross_build.build(folder))
    assert unresolved(symbols) == []
    assert symbols["_MTLCopyAllDevices"] == "Metal"
    assert symbols["_OBJC_CLASS_$_MPSNDArrayMatrixMultiplication"] == "MetalPerformanceShaders"


def test_a_planted_missing_symbol_is_found(tmp_path):
    source, library = tmp_path / "planted.c", tmp_path / "planted.dylib"
    source.write_text("void nowhere(void); void call(void) { nowhere(); }")
    flags = ["-shared", "-undefined", "dynamic_lookup", "-o", library]
    run(*cross_build.ZIG, "cc", *cross_build.TARGET, *flags, source)
    assert unresolved(cross_build.imported_symbols(library)) == ["_nowhere"]


def test_the_module_builds_without_objective_cxx_that_fails(folder, headers):
    alter(headers, "Metal", "maxBufferLength", "renamedByApple")
    assert "The Objective-C++ failed to build" in cross_build.configure(folder, headers)
    symbols = cross_build.imported_symbols(cross_build.build(folder))
    assert unresolved(symbols) == [] and "Metal" not in symbols.values()
    assert "TORCH_TILED_OBJCXX_FAILED" in (folder / "build.ninja").read_text()


@pytest.mark.parametrize("sdk", [14, 26])
def test_the_product_compiles_against_each_sdk(sdk, tmp_path):
    """No other file depends on the SDK's version."""
    (tmp_path / "sdk.h").write_text(cross_build.sdk_version(sdk))
    cross_build.compile_file(PRODUCTS, "-include", tmp_path / "sdk.h", output=tmp_path / "out.o")


def test_a_planted_missing_version_check_is_found(tmp_path):
    text = PRODUCTS.read_text()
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
def test_a_planted_wrong_declaration_is_found(headers, framework, right, wrong, found):
    alter(headers, framework, right, wrong)
    (problem,) = selectors.disagreements(headers)
    assert found in problem
