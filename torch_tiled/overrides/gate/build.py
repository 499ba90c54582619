"""Compiles the gate, and checks it in a child process before any other process loads it."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from torch_tiled.common import isolation

SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_PATIENCE_SECONDS = 300.0  # For the compiler, for the child, and for another process's build.
_MOST_QUOTED_CHARACTERS = 300


class Unavailable(Exception):
    """Why there is no gate, as a clause. Only a failure that `would_recur` is cached."""

    def __init__(self, reason: str, *, would_recur: bool = False) -> None:
        super().__init__(reason)
        self.would_recur = would_recur


def checked_library(*, retry: bool = False) -> Path:
    """From the cache, if it is intact. A failure is cached until `retry` or another compiler."""
    binary = isolation.cache_folder() / f"gate-{_fingerprint()}.so"
    if _is_intact(binary):
        return binary
    if not isolation.is_possible():
        raise Unavailable("there is no Python interpreter to check it")
    from filelock import FileLock, Timeout

    try:
        binary.parent.mkdir(parents=True, exist_ok=True)
        # The system frees the lock of a process that is killed.
        with FileLock(binary.with_suffix(".lock"), timeout=_PATIENCE_SECONDS):
            if not _is_intact(binary):
                _build(binary, retry)
    except Timeout:
        raise Unavailable("another process has been building it for minutes") from None
    except OSError as error:
        reason = f"its cache cannot be written: {error}"
        _say(f"using a slower check, as {reason}. Set TORCH_TILED_CACHE_DIR to another folder.")
        raise Unavailable(reason) from None
    return binary


def command(compiler: list[str], output: Path, platform: str = sys.platform) -> list[str]:
    options = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]
    if platform == "linux":
        options.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    files = ["-isystem", str(_TORCH / "include"), str(SOURCES / "gate.cpp"), "-o", str(output)]
    libraries = [f"-L{_TORCH / 'lib'}", f"-Wl,-rpath,{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    return [*compiler, *options, *files, *libraries]


def _digest(data: bytes | str) -> str:
    return hashlib.sha256(os.fsencode(data)).hexdigest()[:16]


def _fingerprint() -> str:
    sources = [(SOURCES / name).read_text("utf-8") for name in ("gate.cpp", "formula.h")]
    return _digest(repr([sources, torch.__version__, torch.version.git_version, _TORCH]))


def _is_intact(binary: Path) -> bool:
    """Loading a truncated library would kill the process."""
    try:
        return binary.with_suffix(".sum").read_bytes() == _digest(binary.read_bytes()).encode()
    except OSError:
        return False


def _say(line: str) -> None:
    if sys.stderr:
        print(f"torch_tiled: {line}", file=sys.stderr)


def _identify(compiler: list[str]) -> tuple[str, bool]:
    """A cache key for the compiler, and whether it runs. On macOS only `--version` changes."""
    try:
        version = _run([*compiler, "--version"])
    except Unavailable as error:
        return repr([compiler, error]), False
    return repr([compiler, version, os.stat(shutil.which(compiler[0]) or "").st_mtime_ns]), True


def _build(binary: Path, retry: bool) -> None:
    compiler = shlex.split(os.environ.get("CXX", "").strip() or "c++")
    identity, works = _identify(compiler)
    failure = binary.with_suffix(f".{_digest(identity)}.failed")
    if failure.exists() and not retry:
        raise Unavailable(failure.read_text("utf-8", "replace"))
    if works:
        _say(f"building its check for torch {torch.__version__}, once.")
    for left_over in binary.parent.glob(f"{binary.stem}.*.partial"):
        left_over.unlink()
    # A name of its own, since the compiler of a killed build may still be writing.
    partial = binary.with_suffix(f".{os.getpid()}.partial")
    try:
        _run(command(compiler, partial))
        _check(partial)
        binary.with_suffix(".sum").write_text(_digest(partial.read_bytes()), "ascii")
        partial.replace(binary)
    except Unavailable as error:
        tools = "Run xcode-select --install" if sys.platform == "darwin" else "Install g++"
        _say(f"using a slower check, as {error}. {tools}, or set CXX to a C++20 compiler.")
        if error.would_recur:
            failure.write_text(str(error), "utf-8")
        raise
    finally:
        partial.unlink(missing_ok=True)


def _run(arguments: list[str]) -> str:
    try:
        done = subprocess.run(
            arguments, input="", capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Unavailable("its compiler hung", would_recur=True) from None
    except FileNotFoundError:
        reason = f"there is no C++ compiler called {arguments[0]}"
        raise Unavailable(reason, would_recur=True) from None
    except OSError as error:
        raise Unavailable(f"its compiler could not start: {error}") from None
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr]
        words = " ".join(lines[0].split())[:_MOST_QUOTED_CHARACTERS]
        raise Unavailable(f"its build failed: {words}", would_recur=done.returncode > 0)
    return done.stdout


def _check(binary: Path) -> None:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_TILED_")}
    environment["TORCH_TILED_DEVICES"] = "none"
    program = f"from torch_tiled.overrides.gate import library; library.check({str(binary)!r})"
    outcome = isolation.run(program, seconds=_PATIENCE_SECONDS, environment=environment)
    if outcome.failure:
        reason = f"its self-check {outcome.failure}"
        raise Unavailable(reason, would_recur=not outcome.is_inconclusive)
