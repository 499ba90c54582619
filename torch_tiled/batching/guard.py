"""Refuses a torch op before it allocates too much, since a system that overcommits never does."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_has_kernel_for_dispatch_key
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tiled.batching.forecast import device_for, forecast, is_dense, storages_of, tensors_in
from torch_tiled.tiling.context import flagged, hide_from_dynamo, state
from torch_tiled.tiling.ledger import Ledger

# Not composites to autograd, but made of other ops, with temporaries as large as their results.
_WORTH_OPENING = ("aten::_euclidean_dist", "aten::_safe_softmax")
_BACKENDS = {
    "cpu": (DispatchKey.CPU, DispatchKey.AutocastCPU),
    "mps": (DispatchKey.MPS, DispatchKey.AutocastMPS),
    "cuda": (DispatchKey.CUDA, DispatchKey.AutocastCUDA),
}
# Torch turns these off below a dispatch mode, and a kernel that calls `conj()` then goes wrong.
_LAZY_VIEW_KEYS = DispatchKey.Conjugate, DispatchKey.Negative


class _Kind(enum.Enum):
    FREE = enum.auto()  # A view, or in place.
    POINTWISE = enum.auto()
    KERNEL = enum.auto()
    COMPOSITE = enum.auto()  # Its parts are checked one by one.
    FOREIGN = enum.auto()  # Not aten's: a rehearsal could have side effects.


_kinds: dict[int, _Kind] = {}  # By id, since an op hashes slowly, and lives for ever.


def _classify(op: Any) -> _Kind:
    if not isinstance(op, OpOverload) or op.namespace == "prim":
        return _Kind.FREE
    if op.namespace != "aten":
        return _Kind.FOREIGN
    schema = op._schema
    # Autograd opens composites before a mode sees them, but not under inference_mode.
    if schema.name in _WORTH_OPENING or _has_kernel(op, DispatchKey.CompositeImplicitAutograd):
        return _Kind.COMPOSITE
    may_resize = "resize" in schema.name or any(argument.is_out for argument in schema.arguments)
    is_new = (each.alias_info is None and "Tensor" in str(each.type) for each in schema.returns)
    if not may_resize and not any(is_new):
        return _Kind.FREE
    return _Kind.POINTWISE if torch.Tag.pointwise in op.tags else _Kind.KERNEL


def _has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    return _dispatch_has_kernel_for_dispatch_key(op.name(), key)


class _Guard(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, *, may_autocast: bool = True) -> None:
        self._ledger = ledger
        self._may_autocast = may_autocast

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch.compile would give up on every function called in a try.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `hide_from_dynamo` does that, without importing the compiler.

    def __enter__(self) -> "_Guard":
        # The base class also saves and restores global flags, which goes wrong across threads.
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(each is not Tensor for each in types):
            return NotImplemented  # A subclass goes first, and the ops that it calls come here.
        kwargs = kwargs or {}
        kind = _kinds.get(id(op)) or _kinds.setdefault(id(op), _classify(op))
        for key in _LAZY_VIEW_KEYS:
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        if kind is _Kind.FREE or state.inside_op:
            return op(*args, **kwargs)
        ledger = self._ledger
        if state.ledger is not ledger:  # A GPU's backward runs on a thread of its own.
            with flagged("ledger", ledger):
                return self.__torch_dispatch__(op, (), args, kwargs)
        if kind is _Kind.COMPOSITE:
            return self._count_afterwards(op, self._open(op, args, kwargs), args, kwargs)
        expected = None
        if kind is not _Kind.FOREIGN:
            expected = forecast(op, args, kwargs, is_pointwise=kind is _Kind.POINTWISE)
        if expected is None:
            return self._count_afterwards(op, op(*args, **kwargs), args, kwargs)
        ledger.require(op, expected.device, expected.peak_bytes)
        result = op(*args, **kwargs)
        if expected.has_new_results:
            for tensor in (result,) if isinstance(result, Tensor) else tensors_in(result):
                ledger.enter(tensor)
        return result

    def _open(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Runs the kernel that torch would, with the guard still on."""
        tensors = list(tensors_in([args, *kwargs.values()]))
        kind = device_for(tensors).type
        if kind not in _BACKENDS or not all(map(is_dense, tensors)):
            return op(*args, **kwargs)
        backend, autocast = _BACKENDS[kind]
        keys = backend, DispatchKey.CompositeImplicitAutograd, DispatchKey.CompositeExplicitAutograd
        key = next(key for key in keys if _has_kernel(op, key))
        guard = self
        if self._may_autocast and _caller_has_autocast(kind):
            # Torch turns it off below a mode. It belongs off only inside an op that it has cast.
            if key == DispatchKey.CompositeExplicitAutograd or _has_kernel(op, autocast):
                guard = _Guard(self._ledger, may_autocast=False)
            else:
                torch._C._dispatch_tls_set_dispatch_key_excluded(autocast, False)
        with guard:
            return op._op_dk(key, *args, **kwargs)

    def _count_afterwards(self, op: OpOverload, result: Any, args: Any, kwargs: Any) -> Any:
        given = storages_of(tensors_in([args, *kwargs.values()]))
        for tensor in tensors_in([result]):
            is_real = is_dense(tensor) and tensor.device.type in _BACKENDS
            if is_real and tensor.untyped_storage()._cdata not in given:
                self._ledger.enter(tensor)
                self._ledger.require(op, tensor.device, 0)
        return result


hide_from_dynamo(_Guard.__torch_dispatch__)


def _caller_has_autocast(kind: str) -> bool:
    with torch._C._RestorePythonTLSSnapshot():
        return torch.is_autocast_enabled(kind)


@contextmanager
def guarded(ledger: Ledger) -> Iterator[None]:
    """In the block, this thread's ops answer to `ledger`."""
    try:
        with flagged("ledger", ledger), _Guard(ledger):
            yield
    finally:
        ledger.close()
