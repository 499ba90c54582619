"""The native check builds for Apple silicon."""

import re

import pytest

from tests.support.macos import cross_build
from tests.support.toolchain import run
from torch_tiled.overrides.gate import build


@pytest.mark.toolchain
def test_it_compiles_and_needs_only_torch(tmp_path):
    compiler = [*cross_build.ZIG, "c++", *cross_build.TARGET, *cross_build.WARNINGS]
    command = build.command(compiler, tmp_path / "gate.so", platform="darwin")
    # Torch's libraries here are for Linux, so their symbols stay open.
    run(*(word for word in command if word[:2] != "-l"), "-O0", "-undefined", "dynamic_lookup")
    symbols = cross_build.imported_symbols(tmp_path / "gate.so")
    unresolved = [name for name, library in symbols.items() if not library]
    assert len(unresolved) > 10
    assert [name for name in unresolved if not re.search("3c10|2at|5torch|6caffe2", name)] == []
