"""A training step of a pretrained language model, unchanged, under limits that stock torch breaks.

Needs the `examples` extra. Run it from the repository as `python -m examples.language_model`.
Without a Mac it uses the tests' simulated device. The limit is lowered so that short text has
oversize attention scores; on a real GPU only torch_tiled obeys it, and stock is not tried.
"""

import argparse
import contextlib
import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

from tests.support import simulated_mps

IS_SIMULATED = simulated_mps.load()  # Before the import, which patches the devices that it finds.

from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

import torch_tiled  # noqa: E402

PREDICTED = 32  # The last tokens of each text. Logits for all would be larger than the scores.


def training_step(model, tokens):
    """The logits, and the gradient of each parameter, on the CPU."""
    model.zero_grad()
    tokens = tokens.to(model.device)
    logits = model(tokens[:, :-1], logits_to_keep=PREDICTED, use_cache=False).logits
    F.cross_entropy(logits.flatten(0, 1), tokens[:, -PREDICTED:].flatten()).backward()
    return logits.detach().cpu(), [each.grad.cpu() for each in model.parameters()]


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def failure_of_stock(model, tokens):
    torch_tiled.unpatch("mps")
    try:
        training_step(model, tokens)
    except simulated_mps.Violation as error:
        return str(error)
    finally:
        torch_tiled.patch("mps")
    return None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--attention", default="sdpa", choices=["sdpa", "eager"])
    parser.add_argument("--texts", type=int, default=4)
    parser.add_argument("--length", type=int, default=920, help="tokens in each text")
    parser.add_argument("--max-elements", type=int, default=39_000_000)
    options = parser.parse_args(argv)

    # In eval mode, since dropout would differ between the devices.
    model = AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation=options.attention, dtype=torch.float32
    ).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    manual = " ".join(" ".join(topics.values()).split())  # Python's own, as sample text.
    count = options.texts * (options.length + 1)
    tokens = tokenizer(manual, truncation=True, max_length=count, return_tensors="pt").input_ids
    tokens = tokens.view(options.texts, -1)
    expected_logits, expected_grads = training_step(model, tokens)

    on_gpu, failure = copy.deepcopy(model).to("mps"), None
    with contextlib.ExitStack() as limits:
        limits.enter_context(torch_tiled.config(max_elements=options.max_elements))
        if IS_SIMULATED:
            limits.enter_context(simulated_mps.limits(max_elements=options.max_elements))
            failure = failure_of_stock(on_gpu, tokens)
            print(f"Stock torch on the simulated device: {failure or 'no failure'}\n")
        torch_tiled.stats(reset=True)
        logits, grads = training_step(on_gpu, tokens)

    errors = {
        "logits": relative_error(logits, expected_logits),
        "worst gradient": max(map(relative_error, grads, expected_grads)),
    }
    print(torch_tiled.stats(), end="\n\n")
    for name, error in errors.items():
        print(f"{name}: relative error {error:.1e} against the CPU")
    return failure, errors


if __name__ == "__main__":
    main()
