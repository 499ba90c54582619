"""Warnings that would otherwise come from every layer or every batch."""

import warnings

_filters_when_given: dict[str, object] = {}


def warn_once(message: str) -> None:
    """Once in a process, and once in each `warnings.catch_warnings` block.

    Python's own record of repeats will not do: any library that touches a filter clears it.
    """
    if _filters_when_given.get(message) is not warnings.filters:
        warnings.warn(message, stacklevel=2)
        _filters_when_given[message] = warnings.filters
