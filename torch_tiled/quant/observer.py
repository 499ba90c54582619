"""An observer for torch.ao that keeps an exact histogram in constant memory."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.ao.quantization.observer import UniformQuantizationObserverBase

from torch_tiled.backends.shared.binning import rounded_to
from torch_tiled.ops import checks
from torch_tiled.ops.histograms import INPUT_DTYPES, extremes
from torch_tiled.quant import observer_state as state
from torch_tiled.quant.casting import KeepsDtypes
from torch_tiled.quant.histogram import LEAST_BINS, Histogram
from torch_tiled.quant.plot import plot_histogram
from torch_tiled.quant.ranges import METHODS, Quantizer, choose_range

_OP = "HistogramObserver"


class HistogramObserver(KeepsDtypes, UniformQuantizationObserverBase):
    """Records the values that pass through it, and chooses a scale and zero point for them.

    Args:
        bins: How many counts it keeps, however much it sees.
        dtype, qscheme, reduce_range, quant_min, quant_max, eps: As for torch.ao's observers. The
            scheme must be per tensor.
        method: How the range is chosen: "minmax", "percentile", "mse" or "entropy". It may be
            changed at any time.
        percentile: For that method, the percentage of values that each end of the range keeps.
    """

    histogram: Tensor
    bin_exponent: Tensor
    first_bin: Tensor
    min_val: Tensor
    max_val: Tensor
    format_version: Tensor

    def __init__(
        self,
        bins: int = 2048,
        dtype: torch.dtype = torch.quint8,
        qscheme: torch.qscheme = torch.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        eps: float = torch.finfo(torch.float32).eps,
        is_dynamic: bool = False,
        *,
        method: str = "mse",
        percentile: float = 99.99,
    ) -> None:
        if qscheme not in (torch.per_tensor_affine, torch.per_tensor_symmetric) or is_dynamic:
            raise NotImplementedError(
                f"{_OP}: only static, per-tensor schemes are supported, but got {qscheme} and "
                f"is_dynamic={is_dynamic}. For channels, use torch.ao's PerChannelMinMaxObserver."
            )
        if not isinstance(bins, int) or bins < LEAST_BINS:
            raise ValueError(f"{_OP}: bins must be an int of {LEAST_BINS} or more, got {bins!r}.")
        super().__init__(dtype, qscheme, reduce_range, quant_min, quant_max, factory_kwargs, eps)
        self.method, self.percentile = method, percentile
        self._check_method(method)
        for name, value in state.as_tensors(Histogram.empty(bins)).items():
            self.register_buffer(name, value.to(self.eps.device))

    @property
    def bins(self) -> int:
        return len(self.histogram)

    @property
    def bin_edges(self) -> Tensor:
        """The `bins + 1` ends of the bins of `histogram`, in float64 on the host."""
        return self._read().edges

    def forward(self, x: Tensor) -> Tensor:
        """Adds the values of `x`, and returns it unchanged."""
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._observe)(x)
        else:
            self._observe(x)
        return x

    def merge(self, other: "HistogramObserver") -> "HistogramObserver":
        """Adds all that `other` has seen, exactly as if this observer had seen it too."""
        if not isinstance(other, HistogramObserver):
            kind = f"{type(other).__module__}.{type(other).__name__}"
            raise TypeError(f"{_OP}: it merges only with its own kind, but got {kind}.")
        if other.bins != self.bins:
            raise ValueError(
                f"{_OP}: cannot merge {other.bins} bins into {self.bins}. Give both the same bins."
            )
        self._write(self._read().merged(other._read()))
        return self

    def reset_min_max_vals(self) -> None:
        """Forgets all values."""
        self._write(Histogram.empty(self.bins))

    def choose_range(self, method: str | None = None) -> tuple[float, float]:
        """The values to keep unclipped, by `method` or else the observer's own."""
        method = self.method if method is None else method
        self._check_method(method)
        histogram = self._read()
        if histogram.is_empty:
            raise RuntimeError(
                f"{_OP}: it has seen no values, so it has no range. Run the model on some data "
                "first, as torch_tiled.quant.calibrate does."
            )
        return choose_range(histogram, method, self._quantizer(), self.percentile)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The scale and the zero point, each of shape (1,), for the chosen range."""
        low, high = torch.tensor(self.choose_range(), dtype=torch.float32, device=self.eps.device)
        return self._calculate_qparams(low, high)

    def plot(self, *methods: str, ax: Any = None) -> Any:
        """Draws the histogram with the range of each method, or of its own. Returns the axes."""
        ranges = {method: self.choose_range(method) for method in methods or [self.method]}
        return plot_histogram(self._read(), ranges, ax)

    def extra_repr(self) -> str:
        return f"method={self.method}, bins={self.bins}, dtype={self.dtype}, qscheme={self.qscheme}"

    def _observe(self, x: Tensor) -> None:
        checks.dense_tensors(_OP, x=x)
        if x.dtype not in INPUT_DTYPES:
            raise TypeError(f"{_OP}: x must hold real numbers, but is {x.dtype}.")
        span = None if x.is_meta else extremes(_OP, x.detach())
        if span is None:
            return
        least, most = rounded_to(torch.float32, *span)
        if not (math.isfinite(least) and math.isfinite(most)):
            found = "NaN" if math.isnan(least) else "infinity, or a value beyond float32,"
            raise RuntimeError(
                f"{_OP}: got {found} in a tensor of shape {list(x.shape)}. It was left out, and "
                "the earlier state is kept. Fix the batch or the layer before it, or skip it."
            )
        self._write(self._read().with_values(_OP, x.detach(), least, most))

    def _check_method(self, method: str) -> None:
        if method not in METHODS:
            raise ValueError(f"{_OP}: unknown method {method!r}; use one of {', '.join(METHODS)}.")
        if not 50 <= self.percentile <= 100:
            raise ValueError(
                f"{_OP}: percentile must be from 50 to 100, as in 99.9, but got {self.percentile}."
            )

    def _quantizer(self) -> Quantizer:
        symmetric = self.qscheme == torch.per_tensor_symmetric
        one = torch.ones((), device=self.eps.device)
        zero_point = int(self._calculate_qparams(-one, one)[1]) if symmetric else 0
        return Quantizer(self.quant_max - self.quant_min, symmetric, zero_point - self.quant_min)

    def _read(self) -> Histogram:
        return state.as_histogram({key: getattr(self, key) for key in state.KEYS})

    def _write(self, histogram: Histogram) -> None:
        with torch.inference_mode():  # The buffers may have been made or moved in that mode.
            for name, value in state.as_tensors(histogram).items():
                getattr(self, name).copy_(value)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *others: Any
    ) -> None:
        stored = {key: state_dict[prefix + key] for key in state.KEYS if prefix + key in state_dict}
        if stored:
            if obstacle := state.obstacle_to_loading(stored):
                error_messages = others[-1]
                error_messages.append(f"{_OP} {prefix.rstrip('.')!r}: {obstacle}")
                return
            if stored["histogram"].shape != self.histogram.shape:
                self.histogram = self.histogram.new_zeros(stored["histogram"].shape)
        # Without a version, as after safetensors, torch.ao would replace the stored eps.
        local_metadata = {**local_metadata, "version": self._version}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)
