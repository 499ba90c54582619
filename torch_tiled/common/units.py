"""Counts and sizes to and from text."""

import re
from fractions import Fraction

_NUMBER = r"\+?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?|\d{1,2} *(?:\*\*|\^) *\d{1,2}"
_COUNT = re.compile(rf"\s*({_NUMBER})\s*", re.IGNORECASE)
_SIZE = re.compile(rf"{_COUNT.pattern}(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def _number(text: str) -> Fraction:
    base, *exponent = re.split(r"\*\*|\^", text.replace("_", ""))
    return Fraction(base) ** int(exponent[0] if exponent else 1)


def parse_count(text: str) -> int:
    """Reads a whole number such as "4096", "1_000_000", "1e9" or "2**30"."""
    match = _COUNT.fullmatch(text)
    if match is None or _number(match[1]).denominator != 1:
        raise ValueError(f"{text!r} is not a whole number")
    return int(_number(match[1]))


def parse_bytes(text: str) -> int:
    """Reads "1e9", "512MB" (powers of 1000) or "1.5 GiB" (powers of 1024)."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a size")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(_number(number) * (1024 if binary else 1000) ** power)


def format_bytes(count: float) -> str:
    for power, unit in ((5, "PiB"), (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"
