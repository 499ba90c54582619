import dataclasses
import json

import pytest
import torch

import torch_tiled
from torch_tiled.explanation.names import known_ops

CALLS = {
    "addmm": "70000 70000x64 64x70000 beta=0.5 alpha=-2",
    "attention": "1x12x29640x64 1x12x29640x64 1x12x29640x64 is_causal=true",
    "baddbmm": "1x1x1 32x20064x128 32x128x20064",
    "bmm": "32x20064x128 32x20064x128.mT",
    "cdist": "21475x64 200000x64 inf",
    "dequantize": "70000x70000:nf4 dtype=half",
    "fake_quantize": "70000x70000 0.1 0 -128 127",
    "histc": "5000000000 2048 -4 4 dtype=int64",
    "iter_bmm": "32x20064x128 32x128x20064",
    "iter_cdist": "21475x64 200000x64 p=1",
    "knn": "1000000x64 1000000x64 10 metric=cosine",
    "linear": "70000x64:half 70000x64:half bias=None",
    "matmul": "70000x70000 70000",
    "mm": "70000x64 64x70000",
    "nanquantile": "5000000000 3x",
    "nf4_linear": "70000x4096 70000x4096:nf4",
    "quantile": "5000000000 0.5",
    "radius": "1000000x64 1000000x64 0.5",
    "softmax": "70000x70000 -1",
    "to_nf4": "70000x70000 block_size=128",
}


@pytest.mark.parametrize("device", ["mps", "cpu"])
@pytest.mark.parametrize("op", known_ops())
def test_every_op_has_a_plan(command, op, device):
    code, out, err = command(f"explain {op} {CALLS[op]} --device {device} --json")
    assert (code, err) == (0, "")
    plan = json.loads(out)
    assert plan["device"] == device and (plan["tile_count"] > 1 or device == "cpu")


def test_it_prints_what_the_function_returns(command):
    a = torch.empty(3, 900, 50, dtype=torch.bfloat16, device="meta")
    with torch_tiled.config(max_elements=10_000, memory_budget="1MB", backend="portable"):
        plan = torch_tiled.explain("bmm", a, a.mT, device="cpu")
    before = repr(torch_tiled.config())
    line = "explain bmm 3x900x50 3x900x50.mT --dtype bfloat16 --device cpu"
    line += " --max-elements 10000 --memory-budget 1MB --backend portable"
    assert command(line) == (0, f"{plan}\n", "")
    assert command(f"{line} --json").out == json.dumps(dataclasses.asdict(plan), indent=2) + "\n"
    assert repr(torch_tiled.config()) == before


@pytest.mark.parametrize(
    ("line", "op"),
    [
        ("topk 3x1000000000:half 10 largest=false", "topk"),
        ("convolution 1x3x30000x30000 1x3x3x3 padding=1", "convolution"),
        ("conv2d 1x3x30000x30000 1x3x3x3 None [2,2]", "convolution"),
        ("nll_loss 14400x151936:bfloat16 14400x:int64", "nll_loss"),
    ],
)
def test_other_ops_of_torch(command, line, op):
    (row,) = json.loads(command(f"explain {line} --device mps --json").out)
    assert (row["op"], row["action"], row["plan"]["device"]) == (op, "tiles", "mps")
    heading, printed, *_ = command(f"explain {line} --device mps").out.splitlines()
    assert "line" not in heading and printed.startswith(op) and "tiles" in printed


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("convolutoin 3x3", 2, "did you mean convolution"),
        ("topk 3x3", 1, "missing"),
        ("topk 3x3 4", 1, "not in range"),
        ("bmm 2x3x4", 2, "missing a required argument: 'mat2'"),
        ("mm 3x4 4x5 colour=red", 2, "mm takes input, mat2"),
        ("mm 3,4 4x5", 2, "input must be a shape such as"),
        ("mm 3x4:float7 4x5", 2, "no dtype 'float7'"),
        ("dequantize 3x4:nf4 --dtype int32", 2, "to_nf4"),
        ("mm 3x4 4x5 device=mps", 2, "--device"),
        ("mm 3x4 4x5 --memory-budget lots", 2, "memory_budget must be"),
        (f"mm 3x{2**70} 4x5", 2, "no tensor can be as large"),
        (f"mm {2**40}x{2**40} 4x5", 2, "no tensor can be as large"),
        ("mm 3x4 5x6", 1, "cannot be multiplied"),
        ("cdist 3x4 5x4 p=-1", 1, "non-negative"),
        ("cdist 3x4 5x4 p=two", 1, "real number"),
        ("cdist 30x4 50x4 --backend portable --memory-budget 1", 1, "memory_budget is 1"),
    ],
)
def test_refusals(command, line, code, message):
    finished = command(f"explain {line}")
    assert (finished.code, finished.out) == (code, "") and message in finished.err
