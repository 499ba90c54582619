"""The torch and macOS whose behaviour the device shows."""

import re
from typing import NamedTuple

import torch

OLDEST_TORCH = (2, 10)
MACOS_WITH_EVERY_FAULT = (15, 0)


class Versions(NamedTuple):
    torch: tuple[int, ...]  # major and minor
    macos: tuple[int, ...]


def parse_torch(text: str) -> tuple[int, ...]:
    found = re.match(r"(\d+)\.(\d+)", text)
    if not found or (version := (int(found[1]), int(found[2]))) < OLDEST_TORCH:
        raise ValueError(f'expected a torch version from "2.10" on, got {text!r}')
    return version


_played = Versions(parse_torch(torch.__version__), MACOS_WITH_EVERY_FAULT)


def played() -> Versions:
    """The versions of torch and macOS that the device plays now."""
    return _played


def set_played(versions: Versions) -> None:
    global _played
    _played = versions


def torch_from(minor: int) -> bool:
    """Whether the device plays torch 2.`minor` or a later one."""
    return _played.torch >= (2, minor)


def macos_from(*version: int) -> bool:
    return (*_played.macos, 0, 0) >= version
