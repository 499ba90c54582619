"""Runs a model over sample batches, so that its observers see them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiled.internals import pytree
from torch_tiled.quant.arguments import Model, check_model
from torch_tiled.tiling.progress import Progress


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
    check_model("calibrate", model)
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, Tensor | Mapping) or not is_iterable:
        raise TypeError(
            f"calibrate: batches must be an iterable of batches, but got {type(batches).__name__}. "
            "Pass [batch] for a single one, or tensor.split(batch_size)."
        )
    if max_batches is not None and max_batches < 1:
        raise ValueError(f"calibrate: max_batches must be at least 1, but got {max_batches}.")

    # Unlike `len`, it gives 0 for a DataLoader over a stream.
    length = operator.length_hint(batches) if isinstance(batches, Sized) else 0
    progress = Progress("calibrate", min(filter(None, [length, max_batches]), default=None))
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
    modules, finishers, errors = list(model.modules()), [], []
    with ExitStack() as restore:
        for module in modules:
            restore.callback(setattr, module, "training", module.training)
        model.eval()
        try:
            for module in modules:
                getattr(module, "start_calibration", lambda: None)()
                finishers.append(getattr(module, "finish_calibration", lambda: None))
            yield
        finally:
            for finish in finishers:
                try:
                    finish()
                except Exception as error:
                    errors.append(error)
    if errors:  # After a run that failed they would come from the lack of data, and hide the cause.
        raise errors[0]


def _forward(model: nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    else:
        model(batch[0] if isinstance(batch, tuple | list) else batch)


def _moved(batch: Any, device: str | torch.device) -> Any:
    if hasattr(batch, "to"):  # A tensor, or a container such as those of transformers.
        return batch.to(device)
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
