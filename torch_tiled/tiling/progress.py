"""The progress bar of a long op."""

import sys
import time
from typing import Any

from torch_tiled import settings
from torch_tiled.tiling.context import state

_PATIENCE_SECONDS = 2.0


class Progress:
    """Counts work, and opens a bar once it is due. An op inside another shows none of its own."""

    def __init__(self, label: str, total: int | None, *, is_asked_for: bool = False) -> None:
        """`is_asked_for` if a bar may open although the user called a stock op."""
        self._label = label
        self._total = total
        self._completed = 0
        self._stepped = 0
        self._bar: Any = None
        wanted = settings.current().progress
        self._due = 0.0 if wanted else None
        if wanted == "auto":  # Who calls a stock op expects no bar.
            is_expected = is_asked_for or not state.taken_over
            self._due = time.monotonic() + _PATIENCE_SECONDS if is_expected else None

    def reset(self) -> None:
        self._completed = self._stepped = 0

    def step(self, amount: int) -> None:
        """Notes work inside a piece that is not complete yet."""
        self._stepped += amount
        self._show()

    def announce(self, activity: str) -> None:
        """Shows at once what the op must wait for, until it has completed more."""
        self._due = None if self._due is None else 0.0
        self._show()
        if self._bar is not None:
            self._bar.set_description_str(f"{self._label} ({activity})")

    def complete(self, amount: int) -> None:
        if self._bar is not None:
            self._bar.set_description_str(self._label, refresh=False)
        self._completed += amount
        self._stepped = 0
        self._show()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            state.showing_progress = False

    def _show(self) -> None:
        done = self._completed + self._stepped
        done = done if self._total is None else min(done, self._total)
        if self._bar is None:
            if self._due is None or time.monotonic() < self._due or done == self._total:
                return
            on_terminal = sys.stderr is not None and sys.stderr.isatty()
            if state.showing_progress or not (on_terminal or settings.current().progress is True):
                self._due = None
                return
            self._open(done)
        self._bar.update(done - self._bar.n)

    def _open(self, done: int) -> None:
        from tqdm import tqdm

        state.showing_progress = True
        shape = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
        if self._total is None:
            shape = "{desc} {n} done in {elapsed}"
        self._bar = tqdm(
            desc=self._label, total=self._total, initial=done, leave=False, bar_format=shape
        )
