"""Builds one C++ file against the installed torch, once for each source and torch version."""

import ctypes
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

TORCH = Path(torch.__file__).parent


def load_extension(source: Path) -> ctypes.CDLL:
    """Compile `source` unless the user's cache has it, and load it."""
    fingerprint = hashlib.sha256(source.read_bytes() + f"{torch.__version__} {TORCH}".encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_tiled-tests"
    cache.mkdir(parents=True, exist_ok=True)
    binary = cache / f"{source.stem}-{fingerprint.hexdigest()[:16]}.so"
    with FileLock(binary.with_suffix(".lock")):
        if not binary.exists():
            _compile(source, binary)
    return ctypes.CDLL(str(binary))


def _compile(source: Path, binary: Path) -> None:
    unfinished = binary.with_suffix(".partial")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", str(source)]
    command += ["-isystem", str(TORCH / "include"), "-o", str(unfinished)]
    command += [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    if sys.platform == "linux":
        command.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"could not build {source.name}:\n{done.stderr}")
    unfinished.replace(binary)
