"""The only user of `torch.ao`, which is deprecated. With it, our modules are of its types."""

from typing import Any

from torch import Tensor, nn


class _Linear(nn.Linear):
    def forward(self: Any, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight_fake_quant(self.weight), self.bias)


class _Convolution:
    def forward(self: Any, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight_fake_quant(self.weight), self.bias)


class _Conv1d(_Convolution, nn.Conv1d):
    pass


class _Conv2d(_Convolution, nn.Conv2d):
    pass


class _Conv3d(_Convolution, nn.Conv3d):
    pass


# Its flows know an observer by this base, which also gives it `with_args`.
ObserverBase: Any
# Torch's own layers come first, so that a converted model needs nothing of this package.
_qat_layers: list[type]
try:
    from torch.ao.nn import qat
    from torch.ao.quantization.observer import UniformQuantizationObserverBase
except ImportError:
    ObserverBase, _qat_layers = nn.Module, [_Linear, _Conv1d, _Conv2d, _Conv3d]
else:
    ObserverBase = UniformQuantizationObserverBase
    _qat_layers = [qat.Linear, qat.Conv1d, qat.Conv2d, qat.Conv3d]

# For each stock layer, its subclass that passes the weight through `self.weight_fake_quant`.
QAT_TYPES = dict(zip([nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d], _qat_layers, strict=True))
