"""Trains a pretrained language model, unchanged, without ever building its logits.

Needs the `examples` extra. Run it from the repository as `python -m examples.language_model_loss`.
With `--device mps` and no Mac it uses the tests' simulated device.
"""

import argparse
import contextlib
import copy
from pydoc_data.topics import topics

import torch

from tests.support import simulated_mps

simulated_mps.load()  # Before the import, which patches the devices that it finds.

from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

import torch_tiled  # noqa: E402


def train(model, batches, context):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for tokens in batches.to(model.device):
        with context():
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or folder"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--length", type=int, default=512, help="tokens in each of two texts")
    parser.add_argument("--budget", default="64 MiB")
    options = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    manual = " ".join(" ".join(topics.values()).split())  # Python's own, as sample text.
    count = options.steps * 2 * options.length
    tokens = tokenizer(manual, truncation=True, max_length=count, return_tensors="pt").input_ids
    batches = tokens.view(options.steps, 2, options.length)

    expected = train(copy.deepcopy(model), batches, contextlib.nullcontext)
    torch_tiled.stats(reset=True)
    with torch_tiled.config(memory_budget=options.budget):
        losses = train(model.to(options.device), batches, torch_tiled.deferred)

    print(torch_tiled.stats(), end="\n\n")
    for step, (loss, stock) in enumerate(zip(losses, expected, strict=True)):
        print(f"step {step}: loss {loss:.5f}, and {stock:.5f} from stock torch on the CPU")
    return losses, expected


if __name__ == "__main__":
    main()
