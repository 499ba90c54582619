"""The process-wide settings, from `config(...)` and the TORCH_TILED_* variables."""

import operator
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch_tiled.locks import fork_safe_lock
from torch_tiled.units import parse_bytes


@dataclass(frozen=True)
class Settings:
    """What the user asked for. None leaves a limit to the device."""

    max_elements: int | None = None
    max_inner: int | None = None
    memory_budget: int | None = None
    backend: Literal["auto", "portable"] = "auto"
    progress: Literal["auto"] | bool = "auto"
    # What follows from these values, such as each device's limits. A change starts a new one.
    cache: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)


def _limit(value: Any, parse_text: Callable[[str], int] = int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool):
        raise TypeError(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    number = parse_text(value) if isinstance(value, str) else operator.index(value)
    if number < 1:
        raise ValueError(value)
    return number


def _backend(value: Any) -> str:
    return {"auto": "auto", "portable": "portable"}[str(value).strip().lower()]


def _progress(value: Any) -> str | bool:
    choices: dict[str, str | bool] = {"auto": "auto"}
    choices |= dict.fromkeys(("true", "1", "on", "yes"), True)
    choices |= dict.fromkeys(("false", "0", "off", "no"), False)
    return choices[str(value).strip().lower()]


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "max_elements": (_limit, "a positive integer"),
    "max_inner": (_limit, "a positive integer"),
    "memory_budget": (
        lambda value: _limit(value, parse_bytes),
        'a positive number of bytes, or a size such as "512MB" or "1.5 GiB"',
    ),
    "backend": (_backend, '"auto" or "portable"'),
    "progress": (_progress, '"auto", True or False'),
}


def _parse(name: str, value: Any, source: str) -> Any:
    if name not in _PARSERS:
        raise TypeError(f"config: there is no setting {name!r}; use one of {', '.join(_PARSERS)}")
    parser, expected = _PARSERS[name]
    try:
        return parser(value)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{source} must be {expected}, but got {value!r}") from None


def _from_environment() -> Settings:
    values = {}
    for name in _PARSERS:
        variable = f"TORCH_TILED_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            values[name] = _parse(name, text, variable)
    return Settings(**values)


_current = _from_environment()
_lock = fork_safe_lock()


def current() -> Settings:
    return _current


def _apply(changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that `changes` replaced."""
    global _current
    with _lock:
        earlier = {name: getattr(_current, name) for name in changes}
        _current = replace(_current, **changes)
    return earlier


class config:
    """Changes settings at once, for every thread. In a `with`, restores them on exit.

    Args:
        max_elements: Most elements that a tensor handed to a torch kernel may have or reach.
        max_inner: Longest inner dimension of one product.
        memory_budget: Most scratch memory, in bytes or as "512MB" or "1.5 GiB".
        backend: "auto", or "portable" for plain torch ops only.
        progress: "auto", True or False.

    None returns a limit to the device's default. The values in force are attributes:
    `config().memory_budget`.
    """

    def __init__(self, **changes: int | float | str | None) -> None:
        parsed = {name: _parse(name, value, f"config: {name}") for name, value in changes.items()}
        self._earlier = _apply(parsed)

    def __enter__(self) -> "config":
        return self

    def __exit__(self, *exception: object) -> None:
        _apply(self._earlier)

    def __getattr__(self, name: str) -> Any:
        return getattr(_current, name)

    def __repr__(self) -> str:
        return f"config({', '.join(f'{name}={getattr(_current, name)!r}' for name in _PARSERS)})"
