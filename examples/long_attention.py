"""Attention at the sizes of two crash reports, with sampled rows checked in float64.

Their score matrices, which are never built, would take 48 GiB and 39 GiB.
"""

import argparse
import time

import torch

import torch_tiled

SHAPES = {"32x20064x128": (32, 20064, 128), "12x29640x64": (12, 29640, 64)}
SAMPLES = 16


def exact_rows(query, key, value, rows, is_causal):
    """One head's result at `rows`, by the definition."""
    scores = query[rows].double() @ key.double().T / query.shape[-1] ** 0.5
    if is_causal:
        scores.masked_fill_(torch.arange(len(key)) > rows[:, None], -torch.inf)
    return scores.softmax(-1) @ value.double()


def largest_error(query, key, value, result, is_causal):
    """Over the first row, the last, and some between, of every head."""
    length, errors = query.shape[1], []
    for head in zip(query, key, value, result, strict=True):
        *inputs, found = (tensor.cpu() for tensor in head)
        rows = torch.cat([torch.tensor([0, length - 1]), torch.randint(length, (SAMPLES,))])
        errors.append((found[rows] - exact_rows(*inputs, rows, is_causal)).abs().max())
    return torch.stack(errors).max().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="by default, both")
    parser.add_argument("--device", default="mps" if torch.backends.mps.is_available() else "cpu")
    parser.add_argument("--backend", default="auto", choices=["auto", "portable"])
    parser.add_argument("--causal", action="store_true")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    errors = []
    for name in options.shape or SHAPES:
        inputs = [torch.randn(SHAPES[name]).to(options.device) for _ in range(3)]
        with torch_tiled.config(backend=options.backend):
            print(torch_tiled.explain("attention", *inputs, is_causal=options.causal))
            start = time.perf_counter()
            result = torch_tiled.attention(*inputs, is_causal=options.causal).cpu()
        seconds = time.perf_counter() - start
        errors.append(largest_error(*inputs, result, options.causal))
        print(f"{name}: {seconds:.1f} s, largest error {errors[-1]:.1e} against float64\n")
    return max(errors)


if __name__ == "__main__":
    main()
