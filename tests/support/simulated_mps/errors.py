"""What the simulated device raises. Each type is also the one that a Mac would raise."""


class Violation(RuntimeError):
    """A call that fails on a Mac: by an exception, an abort or a silently wrong result."""


class Float64Violation(Violation, TypeError):
    pass


class MissingKernel(Violation, NotImplementedError):
    pass
