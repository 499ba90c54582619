"""Builds for Apple silicon with zig, against our own declarations of Apple's frameworks."""

import importlib.util
import os
import re
import shlex
import struct
import sys
from pathlib import Path

from ..toolchain import ROOT, cached, run

INCLUDE = Path(__file__).parent / "include"
ZIG = [sys.executable, "-m", "ziglang"]
TARGET = ["-target", "aarch64-macos.14.0"]
# zig turns Clang's availability warnings off, and they are what enforces @available.
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wunguarded-availability-new"]

_OBJC_RUNTIME = (
    "objc_alloc objc_autoreleasePoolPop objc_autoreleasePoolPush objc_autoreleaseReturnValue "
    "objc_begin_catch objc_end_catch objc_msgSend objc_release objc_retain objc_retainAutorelease "
    "objc_retainAutoreleaseReturnValue objc_retainAutoreleasedReturnValue objc_storeStrong "
    "objc_claimAutoreleasedReturnValue objc_unsafeClaimAutoreleasedReturnValue "
    "__objc_personality_v0"
)

# zig links no bundles. A dynamic library has the same symbols.
_COMPILER = """#!/usr/bin/env bash
case " $* " in *" -c "*) exec {command} "$@" ;; esac
exec {command} {search} "${{@/#-bundle/-shared}}"
"""


def zig_libc():
    """The folder of zig's C headers for macOS."""
    package = Path(importlib.util.find_spec("ziglang").origin).parent
    return package / "lib" / "libc" / "include" / "any-darwin-any"


def sdk_version(major):
    """Source that makes the headers after it behave as that SDK's."""
    name = "__MAC_OS_X_VERSION_MAX_ALLOWED"
    return f"#include <Availability.h>\n#undef {name}\n#define {name} {major}0000\n"


def compile_file(source, *flags, output):
    """Compiles one file of the module as the real build does, with warnings as errors."""
    includes = [f"-I{INCLUDE}", f"-I{ROOT / 'csrc'}"]
    options = ["-std=c++20", "-fobjc-arc", *WARNINGS, *includes, *flags]
    run(*ZIG, "c++", *TARGET, *options, "-c", source, "-o", output)


def configure(folder, include):
    """Runs the project's own CMake for macOS, and returns what it printed."""
    options = {
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_PROCESSOR": "arm64",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": _tools() / "c++",
        "CMAKE_CXX_COMPILER_LAUNCHER": "",
        "CMAKE_CXX_FLAGS": shlex.join([*WARNINGS, f"-I{include}"]),
        "CMAKE_CXX_FLAGS_RELEASE": "-O0 -g0 -DNDEBUG",
        "CMAKE_INSTALL_NAME_TOOL": "true",
        "CMAKE_LINK_DEPENDS_USE_LINKER": "OFF",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": run(sys.executable, "-m", "pybind11", "--cmakedir").strip(),
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    command = ["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *defines]
    return run(*command, with_stderr=True)


def build(folder):
    """The module of a configured folder."""
    run("cmake", "--build", folder)
    (module,) = folder.glob("_C*.so")
    return module


def imported_symbols(module):
    """What a Mach-O file leaves to others: each symbol's library, or None for "whoever has it"."""
    data = module.read_bytes()
    magic, cpu, _, _, commands = struct.unpack_from("<5I", data)
    assert (magic, cpu) == (0xFEEDFACF, 0x0100000C), "not an arm64 Mach-O file"

    def text(at):
        return data[at : data.index(0, at)].decode()

    libraries, at = [], 32
    for _ in range(commands):
        command, size, first, second, third = struct.unpack_from("<5I", data, at)
        if command & 0xFF in (0x0C, 0x18):  # LC_LOAD_DYLIB, LC_LOAD_WEAK_DYLIB
            libraries.append(os.path.basename(text(at + first)))
        elif command == 0x02:  # LC_SYMTAB
            table, strings = data[first : first + 16 * second], third
        at += size
    by_ordinal = dict(enumerate(libraries, start=1))
    return {
        text(strings + name): by_ordinal.get(description >> 8)
        for name, kind, _, description, _ in struct.iter_unpack("<IBBHQ", table)
        if kind == 0x01  # External and undefined.
    }


def _tools():
    """A compiler script, and stub libraries that export just what we declare."""
    headers = sorted(INCLUDE.glob("*/*.h"))

    def write(folder):
        symbols = _OBJC_RUNTIME.split()
        (folder / "libobjc.tbd").write_text(_stub("/usr/lib/libobjc.A.dylib", symbols, []))
        for header in headers:
            name, text = header.stem, header.read_text()
            functions = re.findall(r'^extern "C" .*?(\w+)\(', text, re.MULTILINE)
            classes = re.findall(r"^@interface (\w+)", text, re.MULTILINE)
            path = f"/System/Library/Frameworks/{name}.framework/{name}"
            (folder / f"{name}.framework").mkdir(exist_ok=True)
            stub = _stub(path, functions, classes)
            (folder / f"{name}.framework" / f"{name}.tbd").write_text(stub)
        command = shlex.join([*ZIG, "c++", *TARGET])
        search = shlex.join([f"-F{folder}", f"-L{folder}"])
        (folder / "c++").write_text(_COMPILER.format(command=command, search=search))
        (folder / "c++").chmod(0o755)

    return cached("macos-tools", [sys.executable, Path(__file__), *headers], write)


def _stub(install_name, functions, classes):
    return f"""--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: '{install_name}'
exports:
  - targets: [ arm64-macos ]
    symbols: [ {", ".join(f"_{name}" for name in functions)} ]
    objc-classes: [ {", ".join(classes)} ]
    objc-eh-types: [ {", ".join(name for name in classes if name == "NSException")} ]
...
"""
