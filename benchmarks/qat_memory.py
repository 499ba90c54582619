"""Peak memory of quantization-aware training on a ResNet: `python -m benchmarks.qat_memory`."""

import argparse
import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

from torch_tiled import quant
from torch_tiled.common.peak_memory import peak_memory
from torch_tiled.common.units import format_bytes

from .case import Context

BLOCKS = {14: (1, 1, 1, 1), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
MOST_PEAK_RATIO = 1.15

Measure = Callable[[], contextlib.AbstractContextManager[Any]]  # Yields something with `bytes`.


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_normed(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_normed(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_normed(width, 4 * width, 1),
        )
        # Else an untrained network's activations double with each block until they overflow.
        nn.init.constant_(self.branch[-1].get_parameter("weight"), 0.1)
        projection = [] if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet(depth: int, width: int = 64) -> nn.Module:
    """The architecture of He et al. (2015), with the stride in the 3 x 3 convolutions."""
    layers = [*_normed(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, count in enumerate(BLOCKS[depth]):
        for block in range(count):
            layers.append(_Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def prepared(model: nn.Module, images: Tensor, learnable: bool = True) -> nn.Module:
    copied = copy.deepcopy(model)
    # Ranges calibrated under untrained statistics would clip everything in training.
    torch.optim.swa_utils.update_bn([images], copied)
    copied = quant.prepare_qat(copied, learnable=learnable, method="minmax")
    return quant.calibrate(copied, [images[:1]])


def with_stock_quantizers(model: nn.Module) -> nn.Module:
    """A copy with torch.ao's learnable quantizers, at the same places and on the same grids."""

    def stock(ours: quant.FakeQuantize) -> nn.Module:
        theirs = _LearnableFakeQuantize(
            MinMaxObserver if ours.axis is None else PerChannelMinMaxObserver,
            ours.quant_min,
            ours.quant_max,
            dtype=torch.int8 if ours.symmetric else torch.uint8,
            qscheme=torch.per_tensor_affine if ours.axis is None else torch.per_channel_symmetric,
            use_grad_scaling=True,
        ).to(ours.scale.device)
        theirs.scale.data, theirs.zero_point.data = (t.float() for t in ours.calculate_qparams())
        return theirs.enable_param_learning()

    ours = [each for each in model.modules() if isinstance(each, quant.FakeQuantize)]
    return copy.deepcopy(model, memo={id(each): stock(each) for each in ours})


def train(model: nn.Module, images: Tensor, context: Context, steps: int = 1) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    labels = torch.arange(len(images), device=images.device)
    for _ in range(steps):
        with context():
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def step_peaks(model: nn.Module, images: Tensor, measure: Measure) -> dict[str, int]:
    """The most that one training step adds to the model at rest, for each way to train it."""
    unpacked, packed = contextlib.nullcontext, quant.packed_activations
    ways: dict[str, tuple[Callable[[], nn.Module], Context]] = {
        "float": (lambda: model, unpacked),
        "learnt, packed": (lambda: prepared(model, images), packed),
        "fixed, packed": (lambda: prepared(model, images, learnable=False), packed),
        "learnt, unpacked": (lambda: prepared(model, images), unpacked),
        "torch.ao learnable": (lambda: with_stock_quantizers(prepared(model, images)), unpacked),
    }
    peaks = {}
    for name, (make, context) in ways.items():
        trained = make()
        train(trained, images[:2, :, :64, :64], context)  # Loads what only a first step loads.
        with measure() as peak:
            train(trained, images, context)
        peaks[name] = peak.bytes
    return peaks


def growth(
    model: nn.Module, images: Tensor, measure: Measure, batch_counts: Sequence[int] = (100,)
) -> dict[str, tuple[int, int]]:
    """For each loop, the peak of two turns and the peak of all."""
    model = prepared(model, images)

    def steps(count: int) -> None:
        train(model, images, quant.packed_activations, count)

    def forward_passes(count: int) -> None:
        for _ in range(count):
            with quant.packed_activations():
                model(images)

    def calibration_batches(count: int) -> None:
        quant.calibrate(model, (images * (1 + turn / 100) for turn in range(count)))

    def peak_of(loop: Callable[[int], None], count: int) -> int:
        with measure() as peak:
            loop(count)
        return int(peak.bytes)

    loops = [(steps, 20), (forward_passes, 20), *((calibration_batches, n) for n in batch_counts)]
    return {
        f"{count} {loop.__name__.replace('_', ' ')}": (peak_of(loop, 2), peak_of(loop, count))
        for loop, count in loops
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qat_memory", description=__doc__)
    parser.add_argument("--depth", type=int, choices=BLOCKS, default=152)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="of the square images")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--growth", action="store_true", help="measure long loops instead")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    model = resnet(options.depth).to(options.device)
    images = torch.randn(options.batch, 3, options.size, options.size, device=options.device)
    print(f"ResNet-{options.depth} on {list(images.shape)}: peak memory above the model at rest")
    if options.growth:
        # The heap takes some tens of batches to settle, so only two long runs can show growth.
        loops = growth(model, images, lambda: peak_memory(options.device), (100, 1000))
        for name, (short, long) in loops.items():
            print(f"{name:25} {format_bytes(long):>10}  {long / short:.2f}x the peak of 2")
        return
    peaks = step_peaks(model, images, lambda: peak_memory(options.device))
    for name, peak in peaks.items():
        ceiling = f" (at most {MOST_PEAK_RATIO}x)" if name.endswith(", packed") else ""
        print(f"{name:20} {format_bytes(peak):>10}  {peak / peaks['float']:.2f}x float{ceiling}")


if __name__ == "__main__":
    main()
