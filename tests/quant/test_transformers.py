"""Loading and saving NF4 models through transformers."""

import copy
import importlib.metadata
import json
import pickle
import runpy
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

import torch_tiled.transformers
from tests.quant.tiny_models import (
    CONFIGS,
    TOKENS,
    assert_same_model,
    dense_model,
    load,
    logits,
    nf4_layers,
)
from tests.support.memory import peak_cpu_bytes
from tests.support.nf4 import assert_same_bits, no_warnings
from tests.support.pages import blocks
from tests.support.processes import ROOT, run_python
from torch_tiled import quant
from torch_tiled.transformers import from_bitsandbytes

kinds = pytest.mark.parametrize("kind", CONFIGS)
reopen = AutoModelForCausalLM.from_pretrained
UP = "model.layers.1.mlp.up_proj.weight"


def converted(path, **options):
    return quant.linears_to_nf4(reopen(path), **options)


@kinds
def test_a_dense_checkpoint_loads_as_nf4(kind, checkpoint, device):
    with no_warnings():
        model = load(checkpoint(kind), device_map={"": device})
    expected = converted(checkpoint(kind), double_quant=True)
    assert_same_model(model, expected)
    assert len(nf4_layers(model)) == {"llama": 14, "gpt2": 4}[kind]
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {device}
    assert model.lm_head.weight is model.get_input_embeddings().weight
    torch.testing.assert_close(logits(model), logits(expected), rtol=1e-4, atol=1e-4)
    exact = logits(reopen(checkpoint(kind)))
    assert 0 < (logits(model) - exact).norm() < 0.4 * exact.norm()


def test_the_options_and_the_head(tmp_path):
    dense_model(tie_word_embeddings=False).save_pretrained(tmp_path)
    config = quant.NF4Config(block_size=32, skip=["*.mlp", "model.layers.0"])
    model = load(tmp_path, config, dtype=torch.bfloat16)
    assert [name[13:] for name in nf4_layers(model)] == [f"1.self_attn.{n}_proj" for n in "qkvo"]
    weight = model.model.layers[1].self_attn.q_proj.weight
    assert (weight.block_size, weight.double_quant, weight.dtype) == (32, False, torch.bfloat16)
    assert model.config.quantization_config == config == pickle.loads(pickle.dumps(config))
    assert isinstance(config, quant.NF4Config) and config != quant.NF4Config()


def test_a_model_that_stays_dense_brings_a_warning(tmp_path):
    """Falcon's linear layers have a `forward` of their own."""
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
    AutoModelForCausalLM.from_config(transformers.FalconConfig(**sizes)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="nothing was converted"):
        assert not nf4_layers(load(tmp_path))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_new_head_is_dense_and_trainable(is_packed, checkpoint, tmp_path):
    load(checkpoint(), quant.NF4Config(skip=["lm_head", "model.layers.0"])).save_pretrained(
        tmp_path
    )
    path = tmp_path if is_packed else checkpoint()
    options = {} if is_packed else {"quantization_config": quant.NF4Config(skip="*.layers.0")}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path, **options)
    assert type(model.score) is nn.Linear and model.score.weight.requires_grad
    assert model(TOKENS).logits.isfinite().all()
    assert_same_model(AutoModel.from_pretrained(tmp_path), model.model)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda path: quant.NF4Config(block_size=48), ValueError, "power of two"),
        (lambda path: quant.NF4Config(double_quant="false"), TypeError, "must be a bool"),
        (lambda path: quant.NF4Config(skip=nn.Linear), TypeError, "names of modules"),
        (lambda path: load(path, quant.NF4Config(skip="mlp")), ValueError, "'mlp', which matches"),
        (lambda path: load(path, dtype=torch.float64), TypeError, "float64"),
        (lambda path: load(path, device_map={"": "disk"}), ValueError, "cannot be offloaded"),
        (lambda path: load(path, intermediate_size=80), ValueError, r"down_proj\.weight: .*96"),
    ],
)
def test_bad_arguments(call, error, message, checkpoint):
    with pytest.raises(error, match=message):
        call(checkpoint())


@pytest.mark.parametrize("make", [load, converted], ids=["loaded", "converted"])
def test_the_memory_footprint_is_that_of_the_packed_weights(make, checkpoint):
    model, dense_bytes = make(checkpoint()), reopen(checkpoint()).get_memory_footprint()
    weights = [layer.weight for layer in nf4_layers(model).values()]
    saved_bytes = sum(4 * each.numel() - each.packed_bytes for each in weights)
    assert quant.linears_to_dense(copy.deepcopy(model)).get_memory_footprint() == dense_bytes
    assert model.get_memory_footprint() == dense_bytes - saved_bytes
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_loading_holds_one_dense_weight_at_a_time(tmp_path):
    dense = dense_model(num_key_value_heads=2).bfloat16()
    dense.save_pretrained(tmp_path)
    with peak_cpu_bytes() as peak:
        model = load(tmp_path, dtype=torch.float32)  # The cast makes each a copy that is counted.
    kept = sum(getattr(each, "packed_bytes", each.nbytes) for each in model.parameters())
    assert kept < peak.bytes <= kept + 2 * max(each.nbytes for each in model.parameters())


@kinds
@pytest.mark.parametrize("make", [load, converted], ids=["loaded", "converted"])
@pytest.mark.parametrize("shard_size", ["1GB", "6KB"])
def test_a_saved_model_opens_bit_for_bit(kind, make, shard_size, checkpoint, tmp_path):
    model = make(checkpoint(kind))
    for folder in (tmp_path / "first", tmp_path / "again"):
        model.save_pretrained(folder, max_shard_size=shard_size)
        assert (len(list(folder.glob("*.safetensors"))) > 1) == (shard_size == "6KB")
        earlier, (model, info) = model, reopen(folder, output_loading_info=True)
        assert not any(info.values())
        assert_same_model(model, earlier)
        assert torch.equal(logits(model), logits(earlier))
    stored = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert (stored["quant_method"], stored["format_version"]) == ("torch_tiled_nf4", 1)


def test_a_packed_checkpoint_opens_in_another_dtype_and_on_another_device(
    checkpoint, device, tmp_path
):
    model = load(checkpoint(), device_map={"": device})
    model.save_pretrained(tmp_path)
    found = reopen(tmp_path, dtype=torch.bfloat16, device_map={"": device})
    assert {each.device for each in found.parameters()} == {device}
    assert_same_model(found, model.to(torch.bfloat16))


def test_a_head_that_was_converted_by_hand_stays_nf4(tmp_path):
    model = quant.linears_to_nf4(dense_model(tie_word_embeddings=False), skip="*.mlp")
    model.save_pretrained(tmp_path)
    assert "lm_head" in nf4_layers(model)
    assert_same_model(reopen(tmp_path), model)


@pytest.mark.parametrize("by_hand", [False, True])
def test_layers_that_a_checkpoint_holds_as_one_tensor(by_hand, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    dense = AutoModel.from_config(config)
    dense.save_pretrained(tmp_path / "dense")
    assert any("Wqkv" in key for key in load_file(tmp_path / "dense" / "model.safetensors"))
    options = {"quantization_config": quant.NF4Config(skip="*.k_proj")}
    model = AutoModel.from_pretrained(tmp_path / "dense", **options)
    assert_same_model(model, quant.linears_to_nf4(dense, skip="*.k_proj"))
    (dense if by_hand else model).save_pretrained(tmp_path / "packed")
    assert_same_model(AutoModel.from_pretrained(tmp_path / "packed"), model)


def cut(state, key):
    state[key] = state[key][:-1].clone()


HEADER = f"{UP}.quant_state.bitsandbytes__nf4"
DAMAGE = {
    "as the packed data, but has": lambda state: cut(state, UP),
    "as absmax, but has": lambda state: cut(state, f"{UP}.absmax"),
    "nf4 is damaged": lambda state: cut(state, HEADER),
    "lacks nested_absmax": lambda state: state.pop(f"{UP}.nested_absmax"),
    "lacks quant_state": lambda state: state.pop(HEADER),
    "state lacks quant_state": lambda s: [s.pop(key) for key in list(s) if f"{UP}." in key],
    "though its scales": lambda state: state.pop(UP),
    r"it is missing\.": lambda state: [state.pop(key) for key in list(state) if UP in key],
    "NaN or infinity in nested_absmax": lambda state: state[f"{UP}.nested_absmax"].div_(0),
    r"\[64, 96\] in the checkpoint, but \[96, 64\]": lambda state: state.update(
        {key.replace("down", "up"): state[key].clone() for key in state if "1.mlp.down" in key}
    ),
}


@pytest.fixture
def packed(checkpoint, tmp_path):
    load(checkpoint()).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_names_the_tensor(message, packed):
    state = {key: each.clone() for key, each in load_file(packed / "model.safetensors").items()}
    DAMAGE[message](state)
    save_file(state, packed / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"\n{UP}: .*{message}"):
        reopen(packed)


def test_a_dense_weight_that_is_not_finite_is_named(tmp_path):
    dense = dense_model()
    dense.get_parameter(UP).data[3, 3] = torch.nan
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"\n{UP}: .*NaN"):
        load(tmp_path)


@pytest.mark.parametrize(("kept", "lost"), [(-10, r"model\..*weight"), (100, "its"), (0, "its")])
def test_a_truncated_file_names_the_tensor(kept, lost, packed):
    file = packed / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"safetensors is truncated.* the end of {lost}"):
        reopen(packed)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "Upgrade"), ({"blocksize": 32}, "no option")]
)
def test_a_newer_or_misspelt_config_is_refused(change, message, packed):
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] |= change
    (packed / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        reopen(packed)


@kinds
@pytest.mark.parametrize("make_dense", [quant.linears_to_dense, lambda model: model.dequantize()])
def test_a_dequantized_model_is_an_ordinary_one(kind, make_dense, checkpoint, tmp_path):
    model = load(checkpoint(kind))
    expected = logits(model)
    assert make_dense(model) is model and not nf4_layers(model)
    assert list(map(type, model.modules())) == list(map(type, dense_model(kind).modules()))
    model.float().save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(logits(reopen(tmp_path)), expected, rtol=1e-4, atol=1e-4)


@kinds
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_meta_loads_whole(kind, assign, checkpoint):
    """Neither its rotary tables nor its tied head are in the file."""
    with torch.device("meta"):
        model = quant.linears_to_nf4(dense_model(kind))
    state = load_file(checkpoint(kind) / "model.safetensors")
    with no_warnings():
        (model if assign else model.to_empty(device="cpu")).load_state_dict(state, assign=assign)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert torch.equal(logits(model), logits(converted(checkpoint(kind))))


def test_a_square_conv1d_keeps_its_orientation():
    dense, x = Conv1D(64, 64), torch.randn(3, 64)
    layer, other = (quant.linears_to_nf4(each) for each in (copy.deepcopy(dense), Conv1D(64, 64)))
    assert (layer(x) - dense(x)).norm() < 0.15 * dense(x).norm()
    for state in (dense.state_dict(), layer.state_dict(), quant.packed_state_dict(layer)):
        other.reset_parameters()
        other.load_state_dict(state)
        assert_same_bits(other.weight, layer.weight)


@pytest.mark.parametrize("features", [64, 96])
@pytest.mark.parametrize("assign", [False, True])
def test_the_state_of_a_former_conv1d_is_never_transposed_in_silence(features, assign):
    layer, other = (quant.linears_to_nf4(Conv1D(features, 64)) for _ in "ab")
    with pytest.raises(RuntimeError, match=r"weight_is_transposed|size mismatch"):
        Conv1D(features, 64).load_state_dict(layer.state_dict(), assign=assign)
    state = layer.state_dict() | {"weight": layer.weight.dequantize()}
    other.load_state_dict(state, assign=assign)
    assert_same_bits(other.weight, layer.weight)

    layer.weight.data += 1e-3
    dense, x = Conv1D(features, 64), torch.randn(3, 64)
    dense.load_state_dict(layer.state_dict(), assign=assign)
    torch.testing.assert_close(dense(x), layer(x))


@kinds
@pytest.mark.parametrize("is_packed", [False, True])
def test_save_pretrained_saves_the_state_that_it_is_given(kind, is_packed, checkpoint, tmp_path):
    other = quant.linears_to_nf4(dense_model(kind)) if is_packed else dense_model(kind)
    load(checkpoint(kind)).save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(reopen(tmp_path)), logits(other))


def test_generate(checkpoint, device):
    prompt, options = TOKENS[1:2, :3], {"max_new_tokens": 6, "do_sample": False}
    found = load(checkpoint(), device_map={"": device}).generate(prompt.to(device), **options)
    assert found.device == device and found.shape == (1, 9)
    assert torch.equal(found.cpu(), load(checkpoint()).dequantize().generate(prompt, **options))


# ---- bitsandbytes

# With AVX-512, it decodes rows wrongly that end inside a block.
WHOLE_BLOCKS = {"llama": {"intermediate_size": 128}, "gpt2": {}}


@pytest.fixture
def with_bitsandbytes(checkpoint, tmp_path, monkeypatch):
    layers = pytest.importorskip("bitsandbytes").nn.modules
    monkeypatch.setattr(layers, "has_avx512bf16", lambda: False)  # That kernel is not float32.

    def saved(kind="llama", **options):
        dense = checkpoint(kind, **WHOLE_BLOCKS[kind])
        model = load(dense, BitsAndBytesConfig(**options), device_map="cpu")
        model.save_pretrained(tmp_path / "theirs")
        return model, tmp_path / "theirs"

    with torch.compiler.set_stance("force_eager"):
        yield saved


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True}),
        (
            "llama",
            {"bnb_4bit_quant_storage": "bfloat16", "llm_int8_skip_modules": ["lm_head", "up_proj"]},
        ),
        ("gpt2", {}),
    ],
)
def test_a_checkpoint_of_bitsandbytes_opens(kind, options, with_bitsandbytes, tmp_path):
    theirs, path = with_bitsandbytes(kind, **NF4, **options)
    ours = from_bitsandbytes(AutoModelForCausalLM, path, dtype="auto", use_cache=False)
    assert not ours.config.use_cache
    torch.testing.assert_close(logits(ours), logits(theirs), rtol=1e-4, atol=1e-4)

    assert_same_model(ours, quant.linears_to_nf4(theirs, skip=dense_layers(ours)))
    theirs.save_pretrained(tmp_path / "ours")
    assert_same_model(reopen(tmp_path / "ours"), ours)
    written, published = (
        load_file(each / "model.safetensors") for each in (tmp_path / "ours", path)
    )
    assert written.keys() == published.keys()


def test_the_examples_of_the_manual(with_bitsandbytes, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yours = {
        "name": checkpoint(),
        "published_name": with_bitsandbytes(**NF4)[1],
        "device": "cpu",
        "arguments": transformers.TrainingArguments("out", max_steps=1, use_cpu=True),
        "dataset": [{"input_ids": row, "labels": row} for row in TOKENS],
    }
    for example in blocks(ROOT / "docs" / "nf4.md", "py"):
        exec(example, yours)
    assert nf4_layers(yours["model"])
    assert {type(each) for each in yours["merged"].parameters()} == {nn.Parameter}


def dense_layers(model):
    return [name for name, each in model.named_modules() if type(each) is nn.Linear]


def test_bitsandbytes_reads_our_tensors(with_bitsandbytes, checkpoint, tmp_path):
    ours, packed = load(checkpoint(**WHOLE_BLOCKS["llama"])), tmp_path / "ours"
    ours.save_pretrained(packed)
    _, path = with_bitsandbytes(**NF4, bnb_4bit_use_double_quant=True)
    (packed / "config.json").write_text((path / "config.json").read_text())
    theirs = reopen(packed, device_map="cpu")
    assert not nf4_layers(theirs)
    torch.testing.assert_close(logits(theirs), logits(ours), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "name"), [({"load_in_4bit": True}, "FP4"), ({"load_in_8bit": True}, "8-bit")]
)
def test_its_other_formats_are_refused_by_name(options, name, with_bitsandbytes, checkpoint):
    with pytest.raises(ValueError, match=f"bitsandbytes' {name} format"):
        from_bitsandbytes(AutoModelForCausalLM, with_bitsandbytes(**options)[1])
    with pytest.raises(ValueError, match="not a checkpoint of bitsandbytes"):
        from_bitsandbytes(AutoModelForCausalLM, checkpoint())


# ---- Fresh processes


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.20.2")
    with pytest.raises(ImportError, match=r"needs transformers 5\.21 or later"):
        runpy.run_path(torch_tiled.transformers.__file__)


def test_nothing_but_a_config_needs_transformers():
    run_python("""
        import sys, pytest, torch
        from torch_tiled.quant import *
        linears_to_dense(linears_to_nf4(torch.nn.Linear(64, 2)))
        assert not {"transformers", "peft", "bitsandbytes"} & set(sys.modules)
        sys.modules["transformers"] = None
        with pytest.raises(ImportError, match="needs transformers 5.21"):
            NF4Config()
    """)


@pytest.mark.slow
@pytest.mark.parametrize("registers", ["import torch_tiled.transformers", "quant.NF4Config()"])
def test_a_fresh_process_without_bitsandbytes_opens_both(registers, with_bitsandbytes, tmp_path):
    _, path = with_bitsandbytes(**NF4, bnb_4bit_use_double_quant=True)
    model = from_bitsandbytes(AutoModelForCausalLM, path)
    model.save_pretrained(tmp_path / "ours", max_shard_size="6KB")
    torch.save(model, tmp_path / "whole")
    run_python(f"""
        import os, sys, pytest, torch
        sys.modules["bitsandbytes"] = None
        from tests.quant.tiny_models import *
        os.chdir({str(tmp_path)!r})
        with pytest.raises(RuntimeError):
            AutoModelForCausalLM.from_pretrained("ours")

        {registers}
        model = AutoModelForCausalLM.from_pretrained("ours")
        assert_same_model(model, torch.load("whole", weights_only=False))
        from torch_tiled.transformers import from_bitsandbytes
        assert_same_model(model, from_bitsandbytes(AutoModelForCausalLM, "theirs"))
        model.save_pretrained("again", max_shard_size="6KB")
    """)
