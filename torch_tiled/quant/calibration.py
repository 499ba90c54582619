"""Runs a model over sample batches, so that its observers see them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_tiled.internals import pytree
from torch_tiled.tiling.progress import Progress

Model = TypeVar("Model", bound=nn.Module)


def calibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    forward: Callable[[Model, Any], object] | None = None,
    max_batches: int | None = None,
    device: str | torch.device | None = None,
) -> Model:
    """Runs `model` on each batch, in eval mode and without gradients, and returns it.

    Each submodule gets its mode back afterwards. Those that have `start_calibration()` and
    `finish_calibration()` have them called around the run, even if it fails.

    Args:
        batches: Any iterable, such as a DataLoader. A tensor is passed as `model(batch)`, a mapping
            as `model(**batch)`, and a tuple or list of inputs and labels as `model(batch[0])`.
        forward: Called as `forward(model, batch)` instead, for batches of any other form.
        max_batches: Stops after this many.
        device: Where to move each batch's tensors first.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"calibrate: model must be an nn.Module, but got {type(model).__name__}.")
    if isinstance(batches, Tensor | Mapping) or not _is_iterable(batches):
        raise TypeError(
            f"calibrate: batches must be an iterable of batches, but got {type(batches).__name__}. "
            "Pass [batch] for a single one, or tensor.split(batch_size)."
        )
    if max_batches is not None and max_batches < 1:
        raise ValueError(f"calibrate: max_batches must be at least 1, but got {max_batches}.")

    progress = Progress("calibrate", _length(batches, max_batches))
    done = 0
    with _calibrating(model), torch.no_grad(), closing(progress):
        for batch in itertools.islice(batches, max_batches):
            (forward or _forward)(model, batch if device is None else _moved(batch, device))
            progress.complete(1)
            done += 1
        if done == 0:
            raise ValueError("calibrate: batches is empty. Pass at least one batch.")
    return model


@contextmanager
def _calibrating(model: nn.Module) -> Iterator[None]:
    modules = list(model.modules())
    with ExitStack() as restore:
        for module in modules:
            restore.callback(setattr, module, "training", module.training)
        model.eval()
        finishers = []
        try:
            for module in modules:
                getattr(module, "start_calibration", _nothing)()
                finishers.append(getattr(module, "finish_calibration", _nothing))
            yield
        except BaseException:
            _call_all(finishers)  # What they raise now, for lack of data, would hide the cause.
            raise
        if errors := _call_all(finishers):
            raise errors[0]


def _call_all(functions: Iterable[Callable[[], object]]) -> list[Exception]:
    errors = []
    for function in functions:
        try:
            function()
        except Exception as error:
            errors.append(error)
    return errors


def _nothing() -> None:
    pass


def _forward(model: nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    else:
        model(batch[0] if isinstance(batch, tuple | list) else batch)


def _moved(batch: Any, device: str | torch.device) -> Any:
    if hasattr(batch, "to"):  # A tensor, or a container such as those of transformers.
        return batch.to(device)
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _length(batches: Iterable[Any], most: int | None) -> int | None:
    try:
        length = len(batches) if isinstance(batches, Sized) else most
    except TypeError:  # A DataLoader over a stream.
        return most
    return length if most is None or length is None else min(length, most)
