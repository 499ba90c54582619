"""What the simulated device raises. Each type is also the one that a Mac would raise."""

import contextlib
from typing import NoReturn


class Violation(RuntimeError):
    """A call that fails on a Mac: by an exception, an abort or a silently wrong result."""


class Float64Violation(Violation, TypeError):
    pass


class MissingKernel(Violation, NotImplementedError):
    pass


class UnsupportedSize(Violation, NotImplementedError):
    pass


_violations: list[str] = []


def violate(message: str, kind: type[Violation] = Violation) -> NoReturn:
    """Raise, and keep the message for `violations`."""
    _violations.append(message)
    raise kind(message)


def violations() -> list[str]:
    """The messages of all violations so far, whether or not their errors were caught.

    Running out of memory, float64 and a missing kernel are honest errors, and are not among them.
    """
    return list(_violations)


def forget_violations() -> None:
    _violations.clear()


@contextlib.contextmanager
def skip_if_stock_lacks_a_kernel():
    """Older versions of torch have fewer MPS kernels to compare with."""
    try:
        yield
    except UnsupportedSize:
        raise
    except NotImplementedError as error:
        import pytest

        pytest.skip(str(error))
