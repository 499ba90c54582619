"""Records the kernels that a call runs, so that a call of the same form can run just those.

A call's form is its cache key: its shapes, strides, dtypes and numbers. Checks, views, routes and
plans all follow from that. A tape leaves them out, and keeps the torch functions that compute and
our own `step`s. Whatever else the call learnt, such as a value that it read from a tensor, is asked
again on replay, and another answer ends the replay.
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
# What these say of a tensor follows from the form of the call. `__get__` reads an attribute,
# which but for the `_COMPLEX_VIEWS` is at most a view that `as_strided` can make again.
_QUESTIONS_OF_FORM = frozenset(
    [
        *("__get__", "__hash__", "__len__", "dim", "numel", "size", "stride", "storage_offset"),
        *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_neg"),
        *("data_ptr", "element_size", "untyped_storage"),
    ]
)
_COMPLEX_VIEWS = ("real", "imag", "H", "mH")
_CONVERSIONS = frozenset(["contiguous", "cpu", "double", "flatten", "float", "long", "to"])


class DivergedError(Exception):
    """This call goes another way than the one that was recorded."""


class _Entry(NamedTuple):
    function: Callable[..., Any]
    pick_arguments: Callable[[list[Any]], Sequence[Any]]
    slot: int


class Tape(NamedTuple):
    """Each value has a slot. The call's tensors have the first ones, and constants fill theirs."""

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
    """Makes a tape call the function whole, and expect the same answer, or like tensors.

    It is for whatever a tape cannot see: code that reaches memory by its address, changes other
    state, or reads a switch. Tensors must be its arguments, or in tuples or lists of them. One
    that takes no tensor and returns None, as a counter does, waits for the end of a replay.
    If it only `takes_addresses` from its tensors, a replay may pass others that start there.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        recorder = active.recorder
        if recorder is None:
            return function(*arguments, **keywords)
        if takes_addresses:
            arguments = tuple(map(recorder.starting_with, arguments))
        return recorder.run_step(function, arguments, keywords)

    return cast(Function, call)


def abandon() -> None:
    """Says that the call which is being recorded, if any, must not be replayed."""
    if active.recorder is not None:
        active.recorder.abandon()


class Recorder(TorchFunctionMode):
    """Sees the torch functions of one call. A replay holds all its scratch at once."""

    def __init__(self, tensors: Sequence[Tensor], most_scratch_bytes: int) -> None:
        super().__init__()
        self._room = most_scratch_bytes
        self._is_recording = True
        self._slots: list[Any] = [None] * len(tensors)
        self._entries: list[_Entry] = []
        self._counters: list[Callable[[], None]] = []  # Run last: a failed replay must not count.
        self._views: dict[Hashable, int] = {}
        self._bases: dict[Hashable, tuple[Tensor, int]] = {}  # The first tensor on each memory.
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

    def starting_with(self, value: Any) -> Any:
        """For a view, a tensor at its address that a replay has without making it, if any."""
        with internals.without_function_modes():
            if isinstance(value, Tensor) and value.numel() and _memory(value) in self._bases:
                base, _ = self._bases[_memory(value)]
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
        if name.startswith("rand"):  # After a failed replay, the long way would draw again.
            self.abandon()
        if name == "__get__" and getattr(function.__self__, "__name__", "") in _COMPLEX_VIEWS:
            self.abandon()
        if not self._is_recording or name in _QUESTIONS_OF_FORM:
            return function(*arguments, **keywords)
        given = [*arguments, *keywords.values()]
        inputs = tensors_in(given)
        views = [*map(_view, inputs)]
        result = function(*arguments, **keywords)
        outputs = tensors_in(result)
        if not (inputs or outputs) or (name in _CONVERSIONS and result is arguments[0]):
            return result
        if views != [*map(_view, inputs)] or not _is_plain_data(given):
            self.abandon()
        elif any(output is each for output in outputs for each in inputs):  # In place, or `out=`.
            self._add_call(function, arguments, keywords)
        elif not outputs or not all(_memory(each) in self._bases for each in outputs):
            self._room -= sum(each.nbytes for each in outputs)
            slot = self._add_call(function, arguments, keywords)
            self._note_result(result, slot, may_vary=bool(inputs) and not name.startswith("new_"))
        elif len(inputs) > 1:  # A view that another tensor's values may have placed.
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
                self._add(_expect_form, slot, *map(self._constant, (result.shape, result.stride())))
            self._note(result, slot)
        else:
            for position, each in enumerate(result):
                self._note_result(each, self._add(itemgetter(position), slot), may_vary=may_vary)
        if self._room < 0 or len(self._entries) > _MOST_ENTRIES:
            self.abandon()

    def _note(self, tensor: Tensor, slot: int) -> None:
        self._bases.setdefault(_memory(tensor), (tensor.detach(), slot))
        self._views.setdefault(_view(tensor), slot)

    def _slot_of(self, value: Any) -> int:
        if isinstance(value, Tensor) and _memory(value) in self._bases:
            if _view(value) not in self._views:
                self._views[_view(value)] = self._add_view(value)
            return self._views[_view(value)]
        if isinstance(value, (tuple, list)) and tensors_in(value):
            return self._add(_packer(value), *map(self._slot_of, value))
        return self._constant(value.copy() if isinstance(value, list) else value)

    def _slot_of_result(self, result: Any) -> int:
        if isinstance(result, tuple):
            return self._add(_packer(result), *map(self._slot_of_result, result))
        if result is None:
            return self._constant(None)
        if not isinstance(result, Tensor) or _memory(result) not in self._bases:
            self.abandon()
            return -1
        # Autograd forbids in-place changes to a view that was made without gradients.
        slot = self._slot_of(result)
        is_base = slot == self._bases[_memory(result)][1]
        return slot if is_base else self._add(Tensor.detach, slot)

    def _add_view(self, view: Tensor) -> int:
        base, slot = self._bases[_memory(view)]
        shift = view.storage_offset() - base.storage_offset()
        form = [self._constant(each) for each in (tuple(view.shape), view.stride())]
        if shift:
            return self._add(_shifted_view, slot, *form, self._constant(shift))
        return self._add(Tensor.as_strided, slot, *form)

    def _constant(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _add(self, function: Callable[..., Any], *arguments: int) -> int:
        first = arguments[0] if arguments else 0
        picked = arguments if len(arguments) > 1 else [slice(first, first + len(arguments))]
        self._entries.append(_Entry(function, itemgetter(*picked), self._constant(None)))
        return self._entries[-1].slot


def _memory(tensor: Tensor) -> Hashable:
    """Equal for tensors that `as_strided` can turn into one another."""
    return id(tensor.untyped_storage()), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _view(tensor: Tensor) -> Hashable:
    return _memory(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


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


def _expect_form(found: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> None:
    """The shape of `nonzero` follows the data, and the strides of attention follow its kernel."""
    if found.shape != shape or found.stride() != strides:
        raise DivergedError
