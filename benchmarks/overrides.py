"""What the patch costs a program whose calls are safe. Always on the CPU, where it shows most.

A check stays in the dispatcher once it is there, so each side has a process of its own.
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import cache, partial

from .case import Case, Options, Peer

_CALLS = 10_000
_SERVER = """
import os, sys, threading, torch
a, x, large = torch.randn(4, 4), torch.randn(8, 128, 256), torch.randn(2048, 2048)
layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

def patch():
    import torch_tiled.table
    torch_tiled.patch("cpu", ops=torch_tiled.table.all_names())

def in_a_fork(work):
    if not os.fork():
        work()
        os._exit(0)
    assert os.wait()[1] == 0

def count_beside_a_product():
    thread = threading.Thread(target=torch.mm, args=(large, large))
    thread.start()
    for _ in range(3_000_000):
        pass
    thread.join()

for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@cache
def _server(setup: str) -> "subprocess.Popen[str]":
    """It ends with this process, which holds its input open."""
    command = [sys.executable, "-c", _SERVER.replace("for line", f"{setup}\nfor line")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _run(setup: str, statement: str) -> list[object]:
    server = _server(setup)
    assert server.stdin and server.stdout
    print(statement, file=server.stdin, flush=True)
    if not server.stdout.readline():
        raise RuntimeError(f"the process died in {statement}")
    return []


def _case(name: str, statement: str, **target: float) -> Case:
    stock = Peer("torch", partial(_run, "", statement), **target)  # type: ignore[arg-type]
    return Case(name, list, partial(_run, "patch()", statement), [stock])


def cases(options: Options) -> Iterator[Case]:
    for call in ("torch.mm(a, a)", "a.relu()", "a.sum(1)", "torch.cat([a, a])"):
        loop = f"for _ in range({_CALLS * options.scale}): {call}"
        most = 0.5e-6 * _CALLS * options.scale
        yield _case(f"{_CALLS * options.scale:,} patched {call}, 4x4", loop, max_added_seconds=most)
    step = f"for _ in range({options.scale}): model(x).square().mean().backward()"
    yield _case("patched training step, 4-layer transformer, 8x128x256", step, floor=0.98)
    yield _case("a thread beside a patched product", "count_beside_a_product()", floor=0.9)
    # Both forks start with torch imported, and "#" keeps their parent apart from the others.
    nothing = Peer("torch", partial(_run, "#", "in_a_fork(list)"), max_added_seconds=0.15)
    yield Case("importing and patching", list, partial(_run, "#", "in_a_fork(patch)"), [nothing])
