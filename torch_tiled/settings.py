"""The process-wide settings, from `config(...)` and the TORCH_TILED_* variables."""

import operator
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from torch_tiled.common.locks import fork_safe_lock
from torch_tiled.common.units import parse_bytes, parse_count


@dataclass(frozen=True)
class Settings:
    """What the user asked for. None leaves a limit to the device."""

    max_elements: int | None = None
    max_inner: int | None = None
    memory_budget: int | None = None
    backend: Literal["auto", "portable"] = "auto"
    progress: Literal["auto"] | bool = "auto"
    fallback: Literal["host", "error"] = "host"
    defer_above: int | Literal["never"] | None = None
    # What follows from these values, such as each device's limits. A change starts a new one.
    cache: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)


def _limit(value: Any, parse_text: Callable[[str], int] = parse_count) -> int | None:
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


def _one_of(*words: str, **others: bool) -> Callable[[Any], Any]:
    choices = {word: word for word in words} | others
    return lambda value: choices[str(value).strip().lower()]


def _threshold(value: Any) -> int | str | None:
    return "never" if str(value).strip().lower() == "never" else _size(value)


_size = partial(_limit, parse_text=parse_bytes)
_SWITCHES = dict.fromkeys(("true", "1", "on", "yes"), True)
_SWITCHES |= dict.fromkeys(("false", "0", "off", "no"), False)
_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "max_elements": (_limit, "a positive integer"),
    "max_inner": (_limit, "a positive integer"),
    "memory_budget": (_size, 'a positive number of bytes, or a size such as "512MB" or "1.5 GiB"'),
    "defer_above": (_threshold, 'a positive number of bytes, a size such as "4 GiB", or "never"'),
    "backend": (_one_of("auto", "portable"), '"auto" or "portable"'),
    "progress": (_one_of("auto", **_SWITCHES), '"auto", True or False'),
    "fallback": (_one_of("host", "error"), '"host" or "error"'),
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
_listeners: list[Callable[[], None]] = []


@dataclass(eq=False)
class _Change:
    earlier: Any  # The value that it replaced.
    is_open: bool = False  # Its `with` block is running.


# For each setting, the changes that may yet be undone, oldest first. Only `config` holds them.
_changes: dict[str, list[weakref.ref[_Change]]] = {name: [] for name in _PARSERS}


def current() -> Settings:
    return _current


def on_change(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def _set(values: dict[str, Any]) -> None:
    global _current
    _current = replace(_current, **values)
    for listener in _listeners:
        listener()


class config:
    """Changes settings at once, for every thread. In a `with`, restores them on exit.

    Args:
        max_elements: Most elements that a tensor handed to a torch kernel may have or reach.
        max_inner: Longest inner dimension of one product.
        memory_budget: Most scratch memory, in bytes or as "512MB" or "1.5 GiB".
        defer_above: The size above which a patched device defers a result, or "never".
        backend: "auto", or "portable" for plain torch ops only.
        progress: "auto", True or False.
        fallback: What a patched op does with a call that cannot be tiled: "host" or "error".

    None returns a limit to the device's default. The values in force are attributes:
    `config().memory_budget`.
    """

    def __init__(self, **changes: int | float | str | None) -> None:
        parsed = {name: _parse(name, value, f"config: {name}") for name, value in changes.items()}
        with _lock:
            self._changes = {name: _Change(getattr(_current, name)) for name in parsed}
            for name, change in self._changes.items():
                _changes[name] = [*(ref for ref in _changes[name] if ref()), weakref.ref(change)]
            _set(parsed)

    def __enter__(self) -> "config":
        for change in self._changes.values():
            change.is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        """Blocks of different threads may end in any order. The latest open one stays in force."""
        with _lock:
            values = {}
            for name, change in self._changes.items():
                still_open = [each for ref in _changes[name] if (each := ref()) and each.is_open]
                later = still_open[still_open.index(change) + 1 :] if change in still_open else []
                change.is_open = False
                if later:
                    later[0].earlier = change.earlier
                else:
                    values[name] = change.earlier
            _set(values)

    def __getattr__(self, name: str) -> Any:
        return getattr(_current, name)

    def __repr__(self) -> str:
        return f"config({', '.join(f'{name}={getattr(_current, name)!r}' for name in _PARSERS)})"
