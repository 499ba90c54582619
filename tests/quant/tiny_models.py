"""Models of transformers that take no time to build, and what the tests do to them."""

import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.support.nf4 import assert_same_bits
from torch_tiled import quant

TOKENS = torch.arange(48).view(4, 12) * 7 % 50
_SHARED = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_LLAMA = {"intermediate_size": 96, "tie_word_embeddings": True, "initializer_range": 0.1}
CONFIGS = {
    "llama": lambda **changes: transformers.LlamaConfig(
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        **_SHARED | _LLAMA | changes,
    ),
    "gpt2": lambda: transformers.GPT2Config(
        n_embd=64, n_layer=1, n_head=2, n_positions=32, initializer_range=0.1, **_SHARED
    ),
}


def dense_model(kind="llama", **changes):
    return AutoModelForCausalLM.from_config(CONFIGS[kind](**changes)).eval()


def load(path, config=None, **options):
    config = config or quant.NF4Config(double_quant=True)
    return AutoModelForCausalLM.from_pretrained(path, quantization_config=config, **options)


def nf4_layers(model):
    return {name: each for name, each in model.named_modules() if type(each) is quant.NF4Linear}


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS.to(model.device)).logits.cpu()


def assert_same_model(found, expected):
    assert list(nf4_layers(found)) == list(nf4_layers(expected)) != []
    theirs = dict(expected.named_parameters())
    for name, mine in found.named_parameters():
        if isinstance(mine, quant.NF4Tensor):
            assert_same_bits(mine, theirs.pop(name))
            assert not mine.requires_grad
        else:
            torch.testing.assert_close(mine.cpu(), theirs.pop(name).cpu(), rtol=0, atol=0)
    assert not theirs
