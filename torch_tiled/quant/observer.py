"""An observer that keeps an exact histogram in constant memory."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_tiled.ops import checks
from torch_tiled.ops.histograms import INPUT_DTYPES
from torch_tiled.quant import levels, masks, torch_ao
from torch_tiled.quant import observer_state as state
from torch_tiled.quant.casting import KeepsDtypes
from torch_tiled.quant.histogram import LEAST_BINS, Histogram
from torch_tiled.quant.ranges import METHODS, Quantizer, choose_range

_OP = "HistogramObserver"


class HistogramObserver(KeepsDtypes, torch_ao.ObserverBase):
    """Records the values that pass through it, and chooses a scale and zero point for them.

    Args:
        bins: How many counts it keeps, however much it sees.
        dtype, qscheme, reduce_range, quant_min, quant_max, eps: As for torch.ao's observers. The
            scheme must be per tensor.
        method: How the range is chosen: "minmax", "percentile", "mse" or "entropy". It may be
            changed at any time.
        percentile: For that method, the percentage of values that each end of the range keeps.
    """

    eps: Tensor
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
        nn.Module.__init__(self)  # Not that of torch.ao's base, which may be missing.
        self.dtype, self.qscheme, self.is_dynamic = dtype, qscheme, False
        self.reduce_range = reduce_range
        self.has_customized_qrange = quant_min is not None and quant_max is not None
        self.quant_min, self.quant_max = levels.level_range(
            _OP, dtype, quant_min, quant_max, reduce_range
        )
        self.register_buffer("eps", torch.tensor([eps], **nn.factory_kwargs(factory_kwargs)))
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

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, each of shape (1,), for the chosen range."""
        low, high = torch.tensor(self.choose_range(), dtype=torch.float32, device="cpu").split(1)
        below, above, grid = -low.clamp(max=0), high.clamp(min=0), self._quantizer()
        if grid.symmetric:
            scale = (torch.maximum(below, above) / (grid.steps / 2)).clamp_(min=self.eps.cpu())
            zero_point = torch.tensor([self.quant_min + grid.steps_below_zero], device="cpu")
        else:
            scale = ((below + above) / float(grid.steps)).clamp_(min=self.eps.cpu())
            steps_below_zero = (below / scale).round_().long().clamp_(max=grid.steps)
            zero_point = (self.quant_min + steps_below_zero).int()
        return scale.to(self.eps.device), zero_point.to(self.eps.device)

    def plot(self, *methods: str, ax: Any = None) -> Any:
        """Draws the histogram with the range of each method, or of its own. Returns the axes."""
        ranges = {method: self.choose_range(method) for method in methods or [self.method]}
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError(
                    "plot needs matplotlib: pip install 'torch_tiled[plot]'"
                ) from error
            _, ax = pyplot.subplots(layout="constrained")
        histogram = self._read()
        occupied = histogram.counts.nonzero()
        first, stop = int(occupied[0]), int(occupied[-1]) + 1
        counts, edges = histogram.counts[first:stop], histogram.edges[first : stop + 1]
        ax.stairs(counts.tolist(), edges.tolist(), fill=True, color="0.75")
        for number, (method, (low, high)) in enumerate(ranges.items()):
            ax.axvline(low, color=f"C{number}", label=f"{method}: {low:.4g} to {high:.4g}")
            ax.axvline(high, color=f"C{number}")
        # The tails decide the range, and only a logarithmic scale shows them.
        ax.set(xlabel="value", ylabel="count", yscale="log", ylim=(0.5, None))
        ax.legend()
        return ax

    def extra_repr(self) -> str:
        return f"method={self.method}, bins={self.bins}, dtype={self.dtype}, qscheme={self.qscheme}"

    def _observe(self, x: Tensor) -> None:
        checks.dense_tensors(_OP, x=x)
        if x.dtype not in INPUT_DTYPES:
            raise TypeError(f"{_OP}: x must hold real numbers, but is {x.dtype}.")
        if x.is_meta or not x.numel():
            return
        (least,), (most,) = masks.observed_extremes(_OP, x.detach(), None).tolist()
        if least <= most:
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
        given_range = (self.quant_min, self.quant_max) if self.has_customized_qrange else None
        zero_point = levels.symmetric_zero_point(self.dtype, given_range) if symmetric else 0
        return Quantizer(self.quant_max - self.quant_min, symmetric, zero_point - self.quant_min)

    @property
    def _has_values(self) -> bool:
        return not self._read().is_empty

    def _read(self) -> Histogram:
        return state.as_histogram({key: getattr(self, key) for key in state.KEYS})

    def _write(self, histogram: Histogram) -> None:
        with torch.inference_mode():  # The buffers may have been made or moved in that mode.
            for name, value in state.as_tensors(histogram).items():
                getattr(self, name).copy_(value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        stored = {key: state_dict[prefix + key] for key in state.KEYS if prefix + key in state_dict}
        if stored:
            if obstacle := state.obstacle_to_loading(stored):
                error_messages = others[-1]
                error_messages.append(f"{_OP} {prefix.rstrip('.')!r}: {obstacle}")
                return
            if stored["histogram"].shape != self.histogram.shape:
                self.histogram = self.histogram.new_zeros(stored["histogram"].shape)
        # Without a version, as after safetensors, torch.ao's base would replace the stored eps.
        nn.Module._load_from_state_dict(self, state_dict, prefix, *others)
