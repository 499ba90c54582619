"""Builds driver.cpp with each toolchain. A repeat compiles only what has changed."""

import hashlib
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.support.toolchain import CACHE, ROOT, clang, run
from torch_tiled.common import native

CSRC = ROOT / "csrc"

TOOLCHAINS = ("asan", "tsan", "neon", "avx512")

_ASAN = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


@dataclass(frozen=True)
class Build:
    folder: Path
    level: str
    command: tuple[str, ...]


def _without_address_randomization():
    """On new kernels it clashes with the sanitizers' ranges. A container may insist on it."""
    launcher = "setarch", platform.machine(), "-R"
    is_allowed = subprocess.run([*launcher, "true"], capture_output=True).returncode == 0
    return launcher if is_allowed else ()


def build(toolchain, *, csrc=CSRC, folder=None):
    """The asan toolchain includes UBSan. It and tsan take the SIMD level that is in force.

    The avx512 toolchain needs only AVX2. It has ASan too, since wider vectors reach further.
    """
    if toolchain == "neon":
        level, launcher = "neon", ("qemu-aarch64",)
        options = {
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": "aarch64",
            "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
            "CMAKE_CXX_FLAGS": "-O1",
            "CMAKE_EXE_LINKER_FLAGS": "-static",
        }
    elif toolchain == "avx512":
        level, launcher = "avx512", _without_address_randomization()
        options = {
            "CMAKE_CXX_COMPILER": clang(),
            "CMAKE_CXX_FLAGS": "-O1 -fsanitize=address",
            "AVX512_STAND_IN": "ON",
        }
    else:
        level, launcher = native.simd_level(), _without_address_randomization()
        # Clang's TSan does not see loads and stores of more than 16 bytes. GCC's does.
        compiler, flags = (clang(), _ASAN) if toolchain == "asan" else ("g++", "-fsanitize=thread")
        options = {"CMAKE_CXX_COMPILER": compiler, "CMAKE_CXX_FLAGS": f"-O1 -g1 {flags}"}
    options |= {"CSRC": csrc, "LEVEL": level}
    key = hashlib.sha256(repr(options).encode()).hexdigest()[:20]
    folder = folder or CACHE / f"driver-{toolchain}-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    defines = [f"-D{name}={value}" for name, value in options.items()]
    with FileLock(folder / "lock"):
        run("cmake", "-G", "Ninja", "-S", Path(__file__).parent, "-B", folder, *defines)
        run("cmake", "--build", folder)
    return Build(folder, level, (*launcher, str(folder / "driver")))
