"""Loads SmolLM2-135M straight into NF4, beside the dense model: time, memory and perplexity.

Needs the `examples` extra. Each variant runs in a process of its own, so that its peak memory is
its own. The default text is Lincoln's Gettysburg Address, which is in the public domain. The
model knows it almost by heart, so quantizing may cost more there than on a text of your own.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM

from torch_tiled import quant

MODEL = "HuggingFaceTB/SmolLM2-135M"
VARIANTS = {"dense": None, "NF4": {}, "NF4, double quantization": {"double_quant": True}}
WINDOW, NEW_TOKENS = 512, 16
TEXT = """\
Four score and seven years ago our fathers brought forth on this continent, a new nation, \
conceived in Liberty, and dedicated to the proposition that all men are created equal.

Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived \
and so dedicated, can long endure. We are met on a great battle-field of that war. We have come \
to dedicate a portion of that field, as a final resting place for those who here gave their lives \
that that nation might live. It is altogether fitting and proper that we should do this.

But, in a larger sense, we can not dedicate -- we can not consecrate -- we can not hallow -- this \
ground. The brave men, living and dead, who struggled here, have consecrated it, far above our \
poor power to add or detract. The world will little note, nor long remember what we say here, but \
it can never forget what they did here. It is for us the living, rather, to be dedicated here to \
the unfinished work which they who fought here have thus far so nobly advanced. It is rather for \
us to be here dedicated to the great task remaining before us -- that from these honored dead we \
take increased devotion to that cause for which they gave the last full measure of devotion -- \
that we here highly resolve that these dead shall not have died in vain -- that this nation, under \
God, shall have a new birth of freedom -- and that government of the people, by the people, for \
the people, shall not perish from the earth."""


def load(config, checkpoint, nf4_options, device, dtype):
    """No dense linear weight is ever allocated: each goes from the mapped file into its codes."""
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(dtype)
    if nf4_options is not None:
        quant.linears_to_nf4(model, **nf4_options)  # The head, tied to the embedding, stays dense.
    model.to_empty(device=device).tie_weights()
    rotary = model.model.rotary_emb  # Its tables are not in the checkpoint.
    model.model.rotary_emb = type(rotary)(config).to(device)
    for name, parameter in model.requires_grad_(False).named_parameters():
        with safe_open(checkpoint, "pt") as file:  # Closing it gives the mapped pages back.
            parameter.copy_(file.get_tensor(name))
    return model.eval()


def perplexity(model, tokens):
    windows = [each for each in tokens.split(WINDOW, dim=1) if each.numel() > 1]
    total = sum(model(each, labels=each).loss * (each.numel() - 1) for each in windows)
    return (total / sum(each.numel() - 1 for each in windows)).exp().item()


def peak_mebibytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure(nf4_options, text, device, dtype):
    config = AutoConfig.from_pretrained(MODEL)
    checkpoint = hf_hub_download(MODEL, "model.safetensors")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids.to(device)

    memory, start = peak_mebibytes(), time.perf_counter()
    model = load(config, checkpoint, nf4_options, device, dtype)
    row = {"load s": time.perf_counter() - start, "peak host MiB": peak_mebibytes() - memory}
    with torch.inference_mode():
        row["perplexity"] = perplexity(model, tokens)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        start = time.perf_counter()
        model.generate(tokens[:, :4], **lengths, pad_token_id=config.eos_token_id).cpu()
        row["tokens/s"] = NEW_TOKENS / (time.perf_counter() - start)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--text", type=Path, help="a file to measure perplexity on")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else TEXT

    for name, nf4_options in VARIANTS.items():
        arguments = nf4_options, text, options.device, getattr(torch, options.dtype)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            row = pool.apply(measure, arguments)
        print(f"{name:26}" + "   ".join(f"{key} {value:6.2f}" for key, value in row.items()))


if __name__ == "__main__":
    main()
