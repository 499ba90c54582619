"""Finds the extra tools of `make test-native`, runs them, and caches what they build."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "torch_tiled-tests"


class ToolError(RuntimeError):
    """A tool refused its input. The message holds what it printed."""


def clang():
    for name in ("clang++-16", "clang++"):
        if path := shutil.which(name):
            return path
    raise FileNotFoundError("needs Clang 16 or newer: apt-get install clang-16 libclang-rt-16-dev")


def run(*command, stdin=None, with_stderr=False, **options):
    """The output of a command that must succeed."""
    command = [str(part) for part in command]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, **options)
    if done.returncode:
        raise ToolError(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr if with_stderr else done.stdout


def cached(name, inputs, build):
    """A folder that `build(folder)` has filled, once for these `inputs` (texts and files)."""
    digest = hashlib.sha256()
    for part in inputs:
        digest.update(part.read_bytes() if isinstance(part, Path) else part.encode())
    folder = CACHE / f"{name}-{digest.hexdigest()[:20]}"
    finished = folder / "finished"
    if not finished.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not finished.exists():
                build(folder)
                finished.touch()
    return folder
