"""What the simulated device raises. Each type is also the one that a Mac would raise."""

import contextlib


class Violation(RuntimeError):
    """A call that fails on a Mac: by an exception, an abort or a silently wrong result."""


class Float64Violation(Violation, TypeError):
    pass


class MissingKernel(Violation, NotImplementedError):
    pass


@contextlib.contextmanager
def skip_if_stock_lacks_a_kernel():
    """Older versions of torch have fewer MPS kernels to compare with."""
    try:
        yield
    except NotImplementedError as error:
        import pytest

        pytest.skip(str(error))
