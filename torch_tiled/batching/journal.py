"""What a try has changed of gradients, modules' buffers and random state, and how to undo it."""

import gc
import random
import sys
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_tiled import internals
from torch_tiled.batching.forecast import device_for, storages_of
from torch_tiled.common.tensors import tensors_in
from torch_tiled.tiling.context import state
from torch_tiled.tiling.ledger import Ledger

# Finding out what belongs to a module takes a search of all objects. Up to here, a copy is quicker.
_COPIED_UNASKED_BYTES = 64 * 2**20

# Whether an op draws random numbers, and the position and name of each argument that it writes.
Effects = tuple[bool, list[tuple[int, str]]]


def effects_of(op: Any) -> Effects | None:
    if not isinstance(op, internals.OpOverload) or torch.Tag.inplace_view in op.tags:
        return None
    # The schemas of batch norms do not say that they write their statistics.
    arguments = enumerate(internals.schema_of(op).arguments)
    written = [(i, x.name) for i, x in arguments if x.is_write or x.name.startswith("running_")]
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return (is_random, written) if is_random or written else None


class Journal:
    def __init__(self, ledger: Ledger) -> None:
        self.has_stepped = False  # It has changed parameters in a way that it cannot undo.
        self._live, self._earlier = ledger._entries, set(ledger._entries)
        self._undoings: dict[Hashable, Callable[[], object]] = {}
        self._storages: dict[Hashable, int] = {}  # Of the writes that may be none of a module's.
        self._copied_bytes = 0
        self._note_generator(torch.default_generator)
        self._undoings["random"] = partial(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            self._undoings["numpy"] = partial(numpy.set_state, numpy.get_state(legacy=False))

    def note_gradient(self, leaf: Tensor) -> None:
        if id(leaf) not in self._undoings:
            self._undoings[id(leaf)] = partial(setattr, leaf, "grad", grad := leaf.grad)
            if grad is not None:
                self._undoings[id(leaf), 0] = partial(_put_back, grad, grad.detach().clone())

    def note(self, effects: Effects, args: Any, kwargs: Any) -> None:
        """Before an op runs."""
        is_random, written = effects
        if is_random:
            self._note_draw(args, kwargs)
        for tensor in tensors_in([args[i] if i < len(args) else kwargs.get(n) for i, n in written]):
            self._note_write(tensor)

    def undo(self) -> None:
        """Other tensors stay as the try left them, since a function may go on where it stopped."""
        others = {key for key, storage in self._storages.items() if storage not in self._roles}
        for key, undo in reversed(self._undoings.items()):
            if key not in others:
                undo()

    def _note_draw(self, args: Any, kwargs: Any) -> None:
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Generator):
                self._note_generator(each)
        device = kwargs.get("device") or device_for(tensors_in(args))
        if device.type in ("mps", "cuda") and device not in self._undoings:
            gpu = torch.get_device_module(device)
            self._undoings[device] = partial(gpu.set_rng_state, gpu.get_rng_state(device), device)

    def _note_generator(self, generator: torch.Generator) -> None:
        if (key := internals.generator_id(generator)) not in self._undoings:
            saved = generator.clone_state()
            self._undoings[key] = lambda: generator.set_state(saved.get_state())

    def _note_write(self, tensor: Tensor) -> None:
        for storage in self._from_before([tensor]):
            key = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
            if key in self._undoings or self.has_stepped:
                return
            if self._copied_bytes + tensor.nbytes > _COPIED_UNASKED_BYTES:
                self.has_stepped = self._roles.get(storage) == "parameter"
                if self._roles.get(storage) != "buffer":
                    return
            self._undoings[key] = partial(_put_back, tensor.data, tensor.data.clone())
            self._storages[key] = storage
            self._copied_bytes += tensor.nbytes

    def _from_before(self, tensors: list[Tensor]) -> list[int]:
        return [s for s in storages_of(tensors) if s in self._earlier or s not in self._live]

    @cached_property
    def _roles(self) -> dict[int, str]:
        """What each storage is to a module."""
        modules = [vars(each) for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        parameters = [x for m in modules for x in m.get("_parameters", {}).values() if _is_plain(x)]
        found = {
            "parameter": parameters,
            "gradient": [x.grad for x in parameters if x.is_leaf],
            "buffer": [x for m in modules for x in m.get("_buffers", {}).values()],
        }
        return {s: role for role, xs in found.items() for s in storages_of(filter(_is_plain, xs))}


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and internals.has_storage(tensor)


def _put_back(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def journals() -> list[Journal]:
    return [] if torch.compiler.is_compiling() or not state.ledger else state.ledger.journals


def _note_assignment(module: nn.Module, name: str, _: object) -> None:
    for journal in journals() if name in module._buffers else ():
        undo = partial(module._buffers.__setitem__, name, module._buffers[name])
        journal._undoings.setdefault((id(module), name), undo)


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A model that the try has built itself is gone by the next one."""
    for journal in journals():
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        journal.has_stepped |= bool(journal._from_before(parameters))


def _note_compiled_writes(tensors: list[Tensor]) -> None:
    for journal in journals():
        with internals.without_dispatch_modes():
            for tensor in filter(_is_plain, tensors):
                journal._note_write(tensor)


internals.watch_compiled_writes(_note_compiled_writes)
nn.modules.module.register_module_buffer_registration_hook(_note_assignment)
register_optimizer_step_pre_hook(_note_step)
