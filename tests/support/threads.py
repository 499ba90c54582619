import contextlib

import torch


@contextlib.contextmanager
def threads(count):
    """Gives torch, and so the CPU kernels, `count` threads for the block."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)
