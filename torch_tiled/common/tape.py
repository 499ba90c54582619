"""Records the kernels that a call runs, so that later calls like it can replay just those.

Calls are alike if they have one cache key: the same shapes, strides, dtypes and scalar arguments.
Checks, views, routes and plans all follow from that key, so a tape leaves them out. It keeps the
torch functions that compute, and our own functions that are marked as a `step`. A value that the
call read on the way, as with `item()`, is read again on replay, and must come out the same.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tiled import internals
from torch_tiled.common.tensors import builder_of, tensors_in

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ENTRIES = 400  # A longer tape would save little of its call's time.
CONSTANT_TYPES = frozenset(
    [bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.memory_format]
)
# These only read a tensor's metadata, which follows from the cache key. `__get__` reads an
# attribute. If that is a view, `as_strided` can make it again, except for the `_COMPLEX_VIEWS`.
_METADATA_QUERIES = frozenset(
    [
        *("__get__", "__hash__", "__len__", "dim", "numel", "size", "stride", "storage_offset"),
        *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_neg"),
        *("data_ptr", "element_size", "untyped_storage"),
    ]
)
_COMPLEX_VIEWS = ("real", "imag", "H", "mH")
_CONVERSIONS = frozenset(["contiguous", "cpu", "double", "flatten", "float", "long", "to"])


class DivergedError(Exception):
    """A replay found a value or a shape that differs from the recorded one."""


# A function, what picks its arguments from the slots, and the slot of its result.
_Entry = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int]


class Tape(NamedTuple):
    """A program over numbered slots, which hold the call's tensors, constants and results."""

    slots: list[Any]
    entries: list[_Entry]
    result: int

    def replay(self, tensors: list[Tensor]) -> Any:
        values = tensors + self.slots[len(tensors) :]
        for function, pick_arguments, slot in self.entries:
            values[slot] = function(*pick_arguments(values))
        return values[self.result]


class _Active(threading.local):
    recorder: "Recorder | None" = None


active = _Active()


def step(function: Function, *, takes_addresses: bool = False) -> Function:
    """Marks a function that a replay must call again, since a tape cannot see what it does.

    That is code that uses a tensor's address, changes other state, or reads a global setting. Its
    tensors must be arguments, or in tuples or lists. A result that is no tensor must be the same
    on replay. A step with no tensor and no result, such as a counter, runs after all the others.
    If it only `takes_addresses`, a replay may pass any tensor that starts at the same address.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        recorder = active.recorder
        if recorder is None:
            return function(*arguments, **keywords)
        if takes_addresses:
            arguments = tuple(map(recorder.base_at_address_of, arguments))
        return recorder.run_step(function, arguments, keywords)

    return cast(Function, call)


def abandon() -> None:
    """Says that the call which is being recorded, if any, must not be replayed."""
    if active.recorder is not None:
        active.recorder.abandon()


class Recorder(TorchFunctionMode):
    """Records one call. It gives up past `most_scratch_bytes`, as a replay frees nothing early."""

    def __init__(self, tensors: Sequence[Tensor], most_scratch_bytes: int) -> None:
        super().__init__()
        self._scratch_left = most_scratch_bytes
        self._is_recording = True
        self._slots: list[Any] = [None] * len(tensors)
        self._entries: list[_Entry] = []
        self._counters: list[Callable[[], None]] = []  # Run last: a failed replay must not count.
        self._views: dict[Hashable, int] = {}  # The slot of each view.
        self._bases: dict[Hashable, tuple[Tensor, int]] = {}  # The first tensor of each storage.
        for slot, tensor in enumerate(tensors):
            self._note(tensor, slot)

    def switch(self) -> tuple[Callable[[], None], Callable[[], None]]:
        """Functions that make this the thread's active recorder, and that undo it."""
        show = functools.partial(setattr, active, "recorder")
        return functools.partial(show, self), functools.partial(show, None)

    def abandon(self) -> None:
        self._is_recording = False
        self._bases.clear()

    def finish(self, result: Any) -> Tape | None:
        slot = self._slot_of_result(result) if self._is_recording else -1
        for counter in self._counters:
            self._add(counter)
        return Tape(self._slots, self._entries, slot) if self._is_recording else None

    def base_at_address_of(self, value: Any) -> Any:
        """The base of a view that starts where its base does, so that a replay need not make it."""
        with internals.without_function_modes():
            if isinstance(value, Tensor) and value.numel() and _storage_key(value) in self._bases:
                base, _ = self._bases[_storage_key(value)]
                return base if base.numel() and base.data_ptr() == value.data_ptr() else value
        return value

    def run_step(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if not self._is_recording:
            return function(*arguments, **keywords)
        with internals.without_function_modes():
            self._is_recording = False  # Steps within a step are not recorded.
            result = function(*arguments, **keywords)
            self._is_recording = bool(self._bases)  # Empty if the step abandoned the tape.
            if result is None and not tensors_in([*arguments, *keywords.values()]):
                self._counters.append(functools.partial(function, *arguments, **keywords))
            else:
                slot = self._add_call(function, arguments, keywords)
                self._note_result(result, slot, may_vary=False)
        return result

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        if name.startswith("rand"):  # A failed replay and its rerun would both draw numbers.
            self.abandon()
        if name == "__get__" and getattr(function.__self__, "__name__", "") in _COMPLEX_VIEWS:
            self.abandon()
        if not self._is_recording or name in _METADATA_QUERIES:
            return function(*arguments, **keywords)
        given = [*arguments, *keywords.values()]
        inputs = tensors_in(given)
        views = [*map(_view_key, inputs)]
        result = function(*arguments, **keywords)
        outputs = tensors_in(result)
        if not (inputs or outputs) or (name in _CONVERSIONS and result is arguments[0]):
            return result
        if views != [*map(_view_key, inputs)] or not _is_plain_data(given):
            self.abandon()
        elif any(output is each for output in outputs for each in inputs):  # In place, or `out=`.
            self._add_call(function, arguments, keywords)
        elif not outputs or not all(_storage_key(each) in self._bases for each in outputs):
            self._scratch_left -= sum(each.nbytes for each in outputs)
            slot = self._add_call(function, arguments, keywords)
            self._note_result(result, slot, may_vary=bool(inputs) and not name.startswith("new_"))
        elif len(inputs) > 1:  # A view whose position may depend on another tensor's values.
            self.abandon()
        return result

    def _add_call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> int:
        names = [name for name, value in keywords.items() if tensors_in(value)]
        if fixed := {name: value for name, value in keywords.items() if name not in names}:
            function = functools.partial(function, **fixed)
        if names:
            function = _with_keywords(function, names)
        return self._add(function, *map(self._slot_of, [*arguments, *map(keywords.get, names)]))

    def _note_result(self, result: Any, slot: int, *, may_vary: bool) -> None:
        if not tensors_in(result):
            if not _is_plain_data(result):
                self.abandon()
            else:
                self._add(_expect, slot, self._constant(result))
        elif isinstance(result, Tensor):
            if may_vary:
                self._add(_expect_layout, slot, self._constant((result.shape, result.stride())))
            self._note(result, slot)
        else:
            for position, each in enumerate(result):
                self._note_result(each, self._add(itemgetter(position), slot), may_vary=may_vary)
        if self._scratch_left < 0 or len(self._entries) > _MOST_ENTRIES:
            self.abandon()

    def _note(self, tensor: Tensor, slot: int) -> None:
        self._bases.setdefault(_storage_key(tensor), (tensor.detach(), slot))
        self._views.setdefault(_view_key(tensor), slot)

    def _slot_of(self, value: Any) -> int:
        if isinstance(value, Tensor) and _storage_key(value) in self._bases:
            if _view_key(value) not in self._views:
                self._views[_view_key(value)] = self._add_view(value)
            return self._views[_view_key(value)]
        if isinstance(value, (tuple, list)) and tensors_in(value):
            return self._add(_packer(value), *map(self._slot_of, value))
        return self._constant(value.copy() if isinstance(value, list) else value)

    def _slot_of_result(self, result: Any) -> int:
        if isinstance(result, tuple):
            return self._add(_packer(result), *map(self._slot_of_result, result))
        if result is None:
            return self._constant(None)
        if not isinstance(result, Tensor) or _storage_key(result) not in self._bases:
            self.abandon()
            return -1
        # Autograd forbids in-place changes to a view that was made without gradients.
        slot = self._slot_of(result)
        is_base = slot == self._bases[_storage_key(result)][1]
        return slot if is_base else self._add(Tensor.detach, slot)

    def _add_view(self, view: Tensor) -> int:
        base, slot = self._bases[_storage_key(view)]
        shift = view.storage_offset() - base.storage_offset()
        geometry = [self._constant(each) for each in (tuple(view.shape), view.stride())]
        if shift:
            return self._add(_shifted_view, slot, *geometry, self._constant(shift))
        return self._add(Tensor.as_strided, slot, *geometry)

    def _constant(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _add(self, function: Callable[..., Any], *arguments: int) -> int:
        # Of one index, `itemgetter` would return the bare value, and it needs at least one.
        first = arguments[0] if arguments else 0
        picked = arguments if len(arguments) > 1 else [slice(first, first + len(arguments))]
        self._entries.append((function, itemgetter(*picked), slot := self._constant(None)))
        return slot


def _storage_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that `as_strided` can turn into one another."""
    return id(tensor.untyped_storage()), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _view_key(tensor: Tensor) -> Hashable:
    return _storage_key(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


def _is_plain_data(value: Any) -> bool:
    """Whether it holds only tensors and constants that a tape can store."""
    if isinstance(value, slice):
        return all(type(each) in CONSTANT_TYPES for each in (value.start, value.stop, value.step))
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain_data, value))
    return type(value) in CONSTANT_TYPES or isinstance(value, Tensor) or value is Ellipsis


def _packer(like: Any) -> Callable[..., Any]:
    build = builder_of(like)
    return lambda *items: build(items)


def _with_keywords(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Takes the keywords' values after the other arguments."""
    if names == ["out"]:  # By far the most common, and quicker so.
        return lambda *given: function(*given[:-1], out=given[-1])
    cut = -len(names)
    return lambda *given: function(*given[:cut], **dict(zip(names, given[cut:], strict=True)))


def _shifted_view(base: Tensor, shape: Sequence[int], strides: Sequence[int], shift: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + shift)


def _expect(found: Any, recorded: Any) -> None:
    if found != recorded:
        raise DivergedError


def _expect_layout(found: Tensor, recorded: tuple[torch.Size, tuple[int, ...]]) -> None:
    """The shape of `nonzero` follows the data, and the strides of attention follow its kernel."""
    if (found.shape, found.stride()) != recorded:
        raise DivergedError
