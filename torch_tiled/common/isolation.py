"""Runs code that may abort or hang in a process of its own."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_SENT_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_MOST_QUOTED_CHARACTERS = 600


@dataclass(frozen=True)
class Outcome:
    output: str = ""
    failure: str | None = None  # Completes a sentence about the program: "hung for 120 s".
    is_inconclusive: bool = False  # The child never started, or was killed from outside.


def cache_folder() -> Path:
    """Where the results of child processes are cached: verdicts of checks, and compiled code."""
    caches = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    default = Path(os.environ.get("XDG_CACHE_HOME") or caches, "torch_tiled")
    return Path(os.path.expanduser(os.environ.get("TORCH_TILED_CACHE_DIR") or default))


def is_possible() -> bool:
    """Whether a child can be started. In a frozen app, `sys.executable` is the app itself."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def run(program: str, *, seconds: float, environment: Mapping[str, str]) -> Outcome:
    """Runs Python source that can import whatever this process can."""
    path = [os.path.abspath(entry) for entry in sys.path]
    try:
        child = subprocess.run(
            [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}\n{program}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except OSError as error:
        return Outcome(failure=f"could not start: {error}", is_inconclusive=True)
    except subprocess.TimeoutExpired:
        return Outcome(failure=f"hung for {seconds:g} s")
    if child.returncode == 0:
        return Outcome(child.stdout)
    ending = f"died ({signal.strsignal(-child.returncode)})" if child.returncode < 0 else "failed"
    stderr_tail = " ".join(child.stderr.split())[-_MOST_QUOTED_CHARACTERS:]
    failure = f"{ending}: {stderr_tail}" if stderr_tail else ending
    return Outcome(child.stdout, failure, is_inconclusive=-child.returncode in _SENT_FROM_OUTSIDE)
