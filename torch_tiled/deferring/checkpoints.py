"""Backward reruns a checkpointed function, and must meet the same ops as its forward did."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from torch_tiled import internals, settings
from torch_tiled.tiling.context import flagged, state


class Rerun:
    """Takes the place of the function, and runs it as things stood."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._settings = state.settings or settings.current()  # The budget decides what defers.
        self._earlier = WeakIdKeyDictionary()
        self.context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def remember(self, owner: Any, *names: str) -> None:
        """These attributes, as the function first found them."""
        self._earlier.setdefault(owner, {name: getattr(owner, name) for name in names})

    def __call__(self, *args: Any) -> Any:
        later = [(owner, dict(vars(owner))) for owner in self._earlier]
        try:
            for owner, _ in later:
                vars(owner).update(self._earlier[owner])
            with flagged("settings", self._settings), self.context():
                return self._function(*args)
        finally:
            for owner, attributes in later:
                vars(owner).update({name: attributes[name] for name in self._earlier[owner]})


def reruns() -> Iterator[Rerun]:
    """Of each checkpoint whose forward this thread is in, from the innermost."""
    for owner, name in internals.open_checkpoints():
        if not isinstance(getattr(owner, name), Rerun):
            setattr(owner, name, Rerun(getattr(owner, name)))
        yield getattr(owner, name)
