import pytest
import torch

from tests.support.nf4 import assert_same_bits
from torch_tiled.backends.shared.nf4_layout import BLOCK_SIZES, DTYPES
from torch_tiled.quant import NF4Linear, NF4Tensor, linears_to_nf4, packed_state_dict, to_nf4

bnb = pytest.importorskip("bitsandbytes")
quantize_4bit, dequantize_4bit = bnb.functional.quantize_4bit, bnb.functional.dequantize_4bit


@pytest.fixture(autouse=True)
def _without_the_compiler_that_bitsandbytes_calls():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_the_same_codes_and_scales_as_bitsandbytes(dtype, block_size):
    for shape in [(7, 9), (320, 320), (4, 64, 64), (33, 1001)]:
        weight = torch.randn(shape).to(dtype)
        theirs = quantize_4bit(weight, blocksize=block_size, quant_type="nf4")
        ours = to_nf4(weight, block_size=block_size)
        assert_same_bits(ours, NF4Tensor.from_bitsandbytes(*theirs))


@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("shape", [(7, 9), (320, 320)])
def test_each_library_reads_the_others_data(shape, double_quant):
    weight = torch.randn(shape)
    theirs = quantize_4bit(weight, quant_type="nf4", compress_statistics=double_quant)
    imported, ours = NF4Tensor.from_bitsandbytes(*theirs), to_nf4(weight, double_quant=double_quant)
    assert imported.codes.data_ptr() == theirs[0].data_ptr()
    assert torch.equal(imported.codes, ours.codes)
    assert_same_bits(NF4Tensor.from_bitsandbytes(*ours.to_bitsandbytes()), ours)
    for mine, other in ((imported, theirs), (ours, ours.to_bitsandbytes())):
        torch.testing.assert_close(mine.dequantize(), dequantize_4bit(*other), rtol=5e-7, atol=0)
    # bitsandbytes rounds nested scales through a table, which may miss the nearest by one.
    if len(ours.scales) > 1:
        assert (imported.scales.float() - ours.scales.float()).abs().max() <= double_quant


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_loads_a_layer_of_bitsandbytes(storage):
    theirs = bnb.nn.LinearNF4(128, 64, quant_storage=storage).to("cpu")
    ours = NF4Linear(128, 64, double_quant=True)
    ours.load_state_dict(theirs.state_dict())
    assert_same_bits(ours.weight, NF4Tensor.from_bitsandbytes(theirs.weight))
    expected = dequantize_4bit(theirs.weight.data, theirs.weight.quant_state)
    torch.testing.assert_close(ours.weight.dequantize(), expected, rtol=5e-7, atol=0)


@pytest.mark.parametrize("double_quant", [False, True])
def test_converts_a_layer_of_bitsandbytes_and_stores_it_alike(double_quant):
    theirs, x = bnb.nn.LinearNF4(128, 64, compress_statistics=double_quant), torch.randn(3, 128)
    unquantized = bnb.nn.LinearNF4(128, 64)
    dense = unquantized.weight.detach().as_subclass(torch.Tensor)
    assert_same_bits(linears_to_nf4(unquantized).weight, to_nf4(dense))

    stored = theirs.to("cpu").state_dict()
    weight, expected = NF4Tensor.from_bitsandbytes(theirs.weight), theirs(x)
    model = linears_to_nf4(torch.nn.Sequential(theirs))
    assert type(model[0]) is NF4Linear
    assert_same_bits(model[0].weight, weight)
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(packed_state_dict(model[0]), dict(stored), rtol=1e-6, atol=0)


@pytest.mark.parametrize("double_quant", [False, True])
def test_a_layer_that_was_repacked_for_its_cpu_kernel(double_quant):
    theirs = bnb.nn.LinearNF4(128, 64, compress_statistics=double_quant).to("cpu")
    before = NF4Tensor.from_bitsandbytes(theirs.weight).clone()
    repack = bnb.functional._convert_weight_packed_for_cpu
    theirs.weight.data, state = repack(theirs.weight.data, theirs.weight.quant_state)
    ours = linears_to_nf4(theirs).weight
    assert state.packing_format_for_cpu and state.absmax.dtype == torch.bfloat16
    assert torch.equal(ours.codes, before.codes)
    torch.testing.assert_close(ours.dequantize(), before.dequantize(), rtol=2**-8, atol=0)


def test_fp4_and_8_bit_layers_are_refused_by_name():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), bnb.nn.LinearFP4(64, 8).to("cpu"))
    with pytest.raises(ValueError, match=r"layer '1'.*FP4"):
        linears_to_nf4(model)
    assert type(model[0]) is torch.nn.Linear
    eight_bit = bnb.nn.Linear8bitLt(64, 8, has_fp16_weights=False).to("cpu")
    with pytest.raises(ValueError, match=r"weight: .*8-bit"):
        NF4Linear(64, 8).load_state_dict(eight_bit.state_dict(), strict=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_type": "fp4"}, "must be 'nf4'"),
        ({"quant_map": torch.zeros(16)}, "quant_map is not the standard table"),
        ({"nested_offset": 0.5}, "lacks nested_absmax"),
        ({"absmax": torch.ones(3)}, "truncated or inconsistent"),
    ],
)
def test_refuses_other_data(changes, message):
    data, state = quantize_4bit(torch.randn(4, 64), quant_type="nf4")
    with pytest.raises(ValueError, match=f"from_bitsandbytes: .*{message}"):
        NF4Tensor.from_bitsandbytes(data, state.as_dict() | changes)


def test_imports_from_torchao():
    torchao = pytest.importorskip("torchao.quantization")
    theirs = torchao.to_nf4(torch.randn(128, 256))
    ours = NF4Tensor.from_torchao(theirs)
    assert ours.codes is theirs.quantized_data
    # torchao's levels have four decimals.
    most = 5e-5 * ours.scales.max().item()
    torch.testing.assert_close(ours.dequantize(), theirs.get_original_weight(), rtol=0, atol=most)
    assert_same_bits(torch.empty_like(ours).copy_(theirs), ours)
    with pytest.raises(TypeError, match="use to_nf4"):
        NF4Tensor.from_torchao(torch.ones(4))
