"""prepare_qat and convert, on whole models."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import simulated_mps
from tests.support.fake_quant import same_bits
from tests.support.processes import run_python
from torch_tiled import quant


class Padded(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1, 1, 1)))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(input=self.body(x).mean((2, 3)))


LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), (2, 5, 4)),
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 2, 6)),
    "conv2d": (lambda: nn.Conv2d(2, 4, 3, groups=2, bias=False), (2, 2, 5, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 3, 3, stride=2), (2, 2, 4, 4)),
    "subclass": (lambda: Padded(2, 3, 3), (2, 2, 4, 4)),
}


def images(count=6):
    return torch.randn(count, 2, 6, 6)


def prepared(**options):
    return quant.calibrate(quant.prepare_qat(Network(), **options), [images()])


def quantizers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, quant.FakeQuantize)}


@pytest.mark.parametrize("kind", LAYERS)
def test_weight_and_input_are_quantized(kind):
    make, shape = LAYERS[kind]
    plain, x = make(), torch.randn(shape)
    layer = quant.calibrate(quant.prepare_qat(copy.deepcopy(plain), weight_bits=4), [x])

    axis = int(kind == "transposed")
    scale = plain.weight.detach().transpose(0, axis).flatten(1).abs().amax(1) / 7
    zeros = torch.zeros_like(scale, dtype=torch.int32)
    plain.weight.data = torch.fake_quantize_per_channel_affine(
        plain.weight, scale, zeros, axis, -8, 7
    )
    grid = layer.input_fake_quant.calculate_qparams()
    expected = plain(torch.fake_quantize_per_tensor_affine(x, *grid, 0, 255))
    assert torch.equal(layer(x), expected)
    assert torch.equal(quant.convert(layer)(x), expected)


def test_the_model_keeps_its_parameters_and_their_names():
    model = Network()
    before = dict(model.named_parameters())
    after = dict(quant.prepare_qat(model).named_parameters())
    assert all(after[name] is parameter for name, parameter in before.items())
    assert isinstance(model.head, nn.Linear) and len(quantizers(model)) == 6


def test_control_flow_and_shared_layers():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.again = nn.Linear(4, 4)
            self.unused = nn.Linear(4, 4)

        def forward(self, x):
            return self.again(self.first(x)) if x.isfinite().all() else self.unused(x)

    model, x = quant.prepare_qat(Branching()), torch.randn(9, 4)
    quant.calibrate(model, [x])(x).sum().backward()
    assert len(quantizers(model)) == 4 and model.first.input_fake_quant.scale.grad != 0
    with pytest.raises(RuntimeError, match=r"'unused\.input_fake_quant' is not calibrated"):
        quant.convert(model)


def test_a_transformer_does_not_take_its_fast_path_around_the_quantizers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = quant.prepare_qat(nn.TransformerEncoder(layer, 1), activation_bits=3)
    batch = {
        "src": torch.randn(2, 5, 8),
        "src_key_padding_mask": (torch.arange(5) > 3).repeat(2, 1),
    }
    expected = quant.calibrate(model, [batch])(**batch)
    with torch.no_grad():
        for each in (model, quant.convert(model)):
            torch.testing.assert_close(each.eval()(**batch), expected)


@pytest.mark.parametrize(
    "skip, left",
    [
        (lambda model: "body", {"head"}),
        (lambda model: ["body.0", "head"], {"body.2"}),
        (lambda model: "*.2", {"body.0", "head"}),
        (lambda model: nn.Conv2d, {"head"}),
        (lambda model: model.body, {"head"}),
        (lambda model: [model.head, nn.Conv1d], {"body.0", "body.2"}),
    ],
)
def test_skip(skip, left):
    model = Network()
    quant.prepare_qat(model, skip=skip(model))
    assert {name.rpartition(".")[0] for name in quantizers(model)} == left


@pytest.mark.parametrize(
    "options, message",
    [
        ({"skip": "haed"}, "matches nothing"),
        ({"skip": ["body", "head"]}, "no convolution or linear layer"),
        ({"activation_bits": 0}, "bits must be"),
        ({"method": "best"}, "unknown method"),
    ],
)
def test_bad_options_leave_the_model_alone(options, message):
    model = Network()
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        quant.prepare_qat(model, **options)
    assert repr(model) == before


def test_steps_out_of_order():
    model = Network()
    with pytest.raises(ValueError, match="prepare_qat first"):
        quant.convert(model)
    quant.prepare_qat(model)
    for step in (lambda: model(images()), lambda: quant.convert(model)):
        with pytest.raises(RuntimeError, match="not calibrated"):
            step()
    with pytest.raises(ValueError, match="has quantizers already"):
        quant.prepare_qat(model)
    with pytest.raises(ValueError, match="lazy layer"):
        quant.prepare_qat(nn.LazyLinear(3))


def train(model, device, steps):
    x, labels = images().to(device), (torch.arange(6) % 3).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        with quant.packed_activations():
            loss = F.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def test_training_lowers_the_loss_and_moves_every_scale():
    model = prepared(weight_bits=4, activation_bits=4)
    before = {name: each.scale.detach().clone() for name, each in quantizers(model).items()}
    first, *_, last = train(model, "cpu", 40)
    assert last < 0.8 * first
    assert not any(
        torch.equal(each.scale, before[name]) for name, each in quantizers(model).items()
    )


def assert_reads_nothing(device, learnable):
    model = quant.prepare_qat(Network().to(device), learnable=learnable)
    quant.calibrate(model, [images()], device=device)
    with simulated_mps.watch() as seen:
        losses = list(train(model, device, 2))
    assert seen.host_reads == seen.synchronizations == 0
    assert losses[1].item() < losses[0].item()


@pytest.mark.parametrize("learnable", [False, True])
def test_a_training_step_reads_nothing_on_the_host(learnable, mps):
    assert_reads_nothing(mps, learnable)


@pytest.mark.parametrize("learnable", [False, True])
def test_a_training_step_on_metal_reads_nothing_on_the_host(learnable, native_mps):
    assert_reads_nothing(native_mps, learnable)


def test_autocast():
    model, x = prepared(), images()
    with torch.autocast("cpu"), quant.packed_activations():
        y = model(x)
    y.sum().backward()
    torch.testing.assert_close(y.float(), model(x), rtol=0.05, atol=0.02)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_copies_and_checkpoints():
    model, x = prepared(), images()
    with torch.device("meta"):
        hollow = quant.prepare_qat(Network())
    restored = hollow.to_empty(device="cpu")
    restored.load_state_dict(model.state_dict())
    for other in (restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), model(x))


def test_per_sample_gradients():
    model, x = prepared(), images(2)
    parameters = dict(model.named_parameters())

    def loss(parameters, image):
        return torch.func.functional_call(model, parameters, image[None]).sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    expected = torch.autograd.grad(model(x[1:]).sum(), list(parameters.values()))
    torch.testing.assert_close([each[1] for each in found.values()], list(expected))


def test_compile():
    model, x = prepared(), images()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    model.head.input_fake_quant.scale.data.fill_(-1)
    found, expected = (
        torch.autograd.grad((each(x) + each(-x)).sum(), list(model.parameters()))
        for each in (compiled, model)
    )
    assert all(map(same_bits, found, expected))


def test_the_converted_model_runs_without_this_package(tmp_path):
    model, x = prepared().eval(), images()
    converted = quant.convert(model)
    assert len(quantizers(model)) == 6 and not quantizers(converted)
    program = torch.export.export(converted, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert sum("aten.fake_quantize" in str(node.target) for node in program.graph.nodes) == 6
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((converted.body, x[:4], model.body(x[:4]), model(x[:4])), tmp_path / "body.pt")
    run_python(
        f"""
        import sys, torch
        sys.modules["torch_tiled"] = None
        body, x, features, logits = torch.load({str(tmp_path / "body.pt")!r}, weights_only=False)
        assert torch.equal(body(x), features)
        assert torch.equal(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(x), logits)
        """
    )


def test_a_diverged_model_is_not_converted():
    model = prepared()
    model.head.input_fake_quant.scale.data.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="training has diverged"):
        quant.convert(model)


def test_a_model_prepared_in_inference_mode_can_be_trained(device):
    model, x = Network().to(device), torch.randn(2, 2, 5, 5).to(device)
    with torch.inference_mode():
        quant.calibrate(quant.prepare_qat(model), [x])
        expected = model(x)
    found = model(x)
    found.sum().backward()
    assert torch.equal(found.cpu(), expected.cpu())
    assert all(each.grad is not None for each in model.parameters())


def test_a_refusal_names_the_layer():
    model = nn.Sequential(quant.NF4Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="'0' has a frozen NF4 weight"):
        quant.prepare_qat(model)
    for bad in (torch.nan, -torch.inf):
        model[1].weight.data[0, 0] = bad
        with pytest.raises(RuntimeError, match=r"layer '1'.*NaN or infinity"):
            quant.prepare_qat(model, skip=quant.NF4Linear)
    with pytest.raises(ValueError, match="'out_proj' has quantizers already"):
        quant.prepare_qat(quant.prepare_qat(nn.MultiheadAttention(4, 2)))
