"""The module that fake-quantizes one tensor of a model."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers

from torch_tiled import internals
from torch_tiled.ops import checks
from torch_tiled.ops.quant_grid import check_input, make_grid
from torch_tiled.quant.casting import KeepsDtypes
from torch_tiled.quant.fake_quant import round_to_grid
from torch_tiled.quant.masks import observed_extremes
from torch_tiled.quant.observer import HistogramObserver

# Of the state dict, which docs/quantization-aware-training.md describes.
FORMAT_VERSION = 1

_OP = "FakeQuantize"
_LEAST_SCALE = torch.finfo(torch.float32).eps  # As in torch.ao.
_BITS = range(2, 17)
# Adam and its kin move a parameter by about the learning rate, which can be many times a scale.
_MOST_RELATIVE_STEP = 0.01

_quantizers: "weakref.WeakSet[FakeQuantize]" = weakref.WeakSet()


class FakeQuantize(KeepsDtypes):
    """Rounds its input to a grid that `quant.calibrate` chooses, and that training may refine.

    Args:
        bits: From 2 to 16.
        symmetric: Whether the levels are signed, with a zero point of 0. Else they start at 0.
        axis: The dimension of the channels, if each has its own scale and zero point.
        learnable: Whether the scale, and the zero point unless it is symmetric, are parameters.
        method, percentile: How `HistogramObserver` chooses the range, by default "mse". Each
            channel takes its full range, so with `axis` the method is "minmax".
    """

    scale: Tensor
    zero_point: Tensor
    observer: "HistogramObserver | _ChannelObserver"

    def __init__(
        self,
        bits: int = 8,
        *,
        symmetric: bool = False,
        axis: int | None = None,
        learnable: bool = True,
        method: str | None = None,
        percentile: float = 99.99,
    ) -> None:
        super().__init__()
        if not isinstance(bits, int) or bits not in _BITS:
            raise ValueError(f"{_OP}: bits must be an int from 2 to 16, but got {bits!r}.")
        if axis is not None and method not in (None, "minmax"):
            raise ValueError(
                f"{_OP}: each channel takes its full range, but got method={method!r}. Leave out "
                "the method or the axis."
            )
        self.quant_min = -(2 ** (bits - 1)) if symmetric else 0
        self.quant_max = self.quant_min + 2**bits - 1
        self.symmetric, self.axis = symmetric, axis
        self.enabled = True  # If not, it returns its input.
        self.is_calibrated = self._is_calibrating = False

        one, zero = torch.ones(1, dtype=torch.float32), torch.zeros(1, dtype=torch.float32)
        self.scale = nn.Parameter(one) if learnable else nn.Buffer(one)
        self.zero_point = nn.Parameter(zero) if learnable and not symmetric else nn.Buffer(zero)

        observer: HistogramObserver | _ChannelObserver
        if axis is None:
            observer = HistogramObserver(
                dtype=torch.int32,
                qscheme=torch.per_tensor_symmetric if symmetric else torch.per_tensor_affine,
                # A symmetric range leaves the lowest level spare, so that neither end is clamped.
                quant_min=-self.quant_max if symmetric else 0,
                quant_max=self.quant_max,
                factory_kwargs={"device": "cpu"},
                method=method or "mse",
                percentile=percentile,
            )
        else:
            observer = _ChannelObserver(axis, symmetric, self.quant_max)
        # Not a submodule: it stays on the host, and out of checkpoints.
        self.__dict__["observer"] = observer
        _quantizers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _quantizers.add(self)

    def forward(self, x: Tensor) -> Tensor:
        if self._is_calibrating:
            check_input(_OP, x)
            self.observer(x)
            return x
        if not self.enabled:
            return x
        self._require_calibration()
        levels = self.quant_min, self.quant_max
        grid = make_grid(_OP, x, self._clamped_scale(), self.zero_point, *levels, self.axis)
        # The factor of "Learned Step Size Quantization" (Esser et al., 2020), as in torch.ao.
        sharing = max(x.numel() // self.scale.numel(), 1)
        return round_to_grid(x, grid, (sharing * self.quant_max) ** -0.5)

    def start_calibration(self) -> None:
        """Until `finish_calibration`, it returns its input, and records it from scratch."""
        self.observer.reset_min_max_vals()
        self._is_calibrating = True

    def finish_calibration(self) -> None:
        """Fits the grid to what was recorded. If that is nothing, the grid stays as it was."""
        self._is_calibrating = False
        if self.observer._has_values:
            self._set_grid(*self.observer.calculate_qparams())
            self.is_calibrated = True

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and the int32 zero point in use, as torch's own fake-quant ops take them."""
        self._require_calibration()
        zero_point = self.zero_point.detach().round().clamp_(self.quant_min, self.quant_max)
        return self.scale.detach().clamp(min=_LEAST_SCALE), zero_point.int()

    def extra_repr(self) -> str:
        levels = f"levels={self.quant_min}..{self.quant_max}"
        return f"{levels}, axis={self.axis}, calibrated={self.is_calibrated}"

    def get_extra_state(self) -> Tensor:
        fields = [FORMAT_VERSION, self.quant_min, self.quant_max, self.is_calibrated]
        return torch.tensor(fields, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.is_calibrated = bool(state[3])

    def _require_calibration(self) -> None:
        if not self.is_calibrated:
            raise RuntimeError(
                f"{_OP}: it is not calibrated, so it has no scale. Run quant.calibrate(model, "
                "batches) on batches that reach it, or load a calibrated state dict."
            )

    def _clamped_scale(self) -> Tensor:
        if internals.is_under_functorch():  # It forbids changing a parameter.
            return self.scale.clamp(min=_LEAST_SCALE)
        # Through .data, since an earlier call may have saved the scale for its backward.
        self.scale.data.clamp_(min=_LEAST_SCALE)
        return self.scale

    def _set_grid(self, scale: Tensor, zero_point: Tensor) -> None:
        """Keeps the tensors, which an optimizer may hold, even if their length changes."""
        _stepping.clear()  # An optimizer's closure may calibrate.
        with torch.inference_mode(self.scale.is_inference()), torch.no_grad():
            for own, new in ((self.scale, scale), (self.zero_point, zero_point)):
                if own.shape != new.shape:
                    own.data, own.grad = own.new_empty(new.shape), None
                own.copy_(new)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        keys = "_extra_state", "scale", "zero_point"
        header, *grid = (state_dict.get(prefix + key) for key in keys)
        error_messages = others[-1]
        if header is not None and (problem := self._mismatch(header)):
            error_messages.append(f"{prefix}{_OP} was stored {problem}")
            return
        vectors = [each for each in grid if isinstance(each, Tensor) and each.dim() == 1]
        if vectors and self.axis is not None and not self.is_calibrated:
            channels = len(vectors[0])  # Only now are they known.
            self._set_grid(self.scale.new_ones(channels), self.scale.new_zeros(channels))
        earlier_errors = len(error_messages)
        super()._load_from_state_dict(state_dict, prefix, *others)
        # The header vouches for the grid that was stored with it, and so only for all of that.
        is_partial = header is not None and any(each is None for each in grid)
        if is_partial or len(error_messages) > earlier_errors:
            self.is_calibrated = False

    def _mismatch(self, header: object) -> str | None:
        fields = header.flatten().long().tolist() if isinstance(header, Tensor) else []
        if fields and fields[0] > FORMAT_VERSION:
            return (
                f"in format {fields[0]}, but this release reads up to {FORMAT_VERSION}. Upgrade "
                "torch_tiled."
            )
        if len(fields) != len(self.get_extra_state()):
            return f"with a damaged _extra_state, {header!r}. Restore the checkpoint unchanged."
        _, quant_min, quant_max, _ = fields
        if (quant_min, quant_max) != (self.quant_min, self.quant_max):
            return (
                f"with levels {quant_min}..{quant_max}, but has {self.quant_min}..{self.quant_max}."
                " Prepare the model with the same bits."
            )
        return None


class _ChannelObserver:
    """The full range of each channel. Unlike torch.ao's, it copies nothing and takes any size."""

    def __init__(self, axis: int, symmetric: bool, quant_max: int) -> None:
        self._axis, self._symmetric, self._quant_max = axis, symmetric, quant_max
        self._ends: Tensor | None = None  # How far each channel reaches below and above zero.

    @property
    def _has_values(self) -> bool:
        return self._ends is not None

    def reset_min_max_vals(self) -> None:
        self._ends = None

    def __call__(self, x: Tensor) -> None:
        checks.least_ndim(_OP, 1, x=x)
        axis = checks.dimension(_OP, self._axis, x)
        if x.numel() == 0:
            return
        if self._ends is not None and self._ends.shape[1] != x.shape[axis]:
            raise RuntimeError(
                f"{_OP}: x of shape {list(x.shape)} has {x.shape[axis]} channels along axis "
                f"{axis}, but earlier batches had {self._ends.shape[1]}. Check the axis."
            )
        lowest, highest = observed_extremes(_OP, x.detach(), axis)
        if (lowest > highest).all():
            return
        ends = torch.stack([-lowest, highest]).clamp_(min=0)
        self._ends = ends if self._ends is None else torch.maximum(self._ends, ends)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        assert self._ends is not None
        steps = self._ends / self._quant_max
        scale = (steps.amax(0) if self._symmetric else steps.sum(0)).clamp_(min=_LEAST_SCALE)
        zero_point = torch.zeros_like(scale) if self._symmetric else (self._ends[0] / scale).round()
        return scale, zero_point


# For each optimizer that is in a step: its scales, and the values that they had before.
_stepping: weakref.WeakKeyDictionary[Any, list[tuple[Tensor, Tensor]]] = weakref.WeakKeyDictionary()


@internals.never_compiled
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ours = {id(each.scale) for each in _quantizers if each.is_calibrated}
    scales = [x for group in optimizer.param_groups for x in group["params"] if id(x) in ours]
    _stepping[optimizer] = [(scale, scale.detach().clone()) for scale in scales]
    if not (scales and isinstance(optimizer, torch.optim.LBFGS)):
        return None

    def holding_scales() -> Tensor:  # Their gradients would ruin its estimate of the curvature.
        loss = (*args[1:], *kwargs.values())[0]()
        for scale in scales:
            scale.grad = None
        return loss

    return args[:1], {"closure": holding_scales}


@internals.never_compiled
def _limit_step(optimizer: Any, *_: Any) -> None:
    for scale, old in _stepping.get(optimizer, ()):
        scale.data.clamp_(old / (1 + _MOST_RELATIVE_STEP), old * (1 + _MOST_RELATIVE_STEP))


optimizers.register_optimizer_step_pre_hook(_before_step)
optimizers.register_optimizer_step_post_hook(_limit_step)
