"""What the table is made of."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

from torch_tiled.internals import Version

# How a kernel launches its work, which decides what it can be handed:
#   graph    MPSGraph. It indexes all the storage behind a view, and allocates under 4 GiB.
#   kernel   One Metal launch with 32-bit indices. Only a view's own elements and span count.
#   safe     Any size: torch splits the launch, uses 64 bits, or only calls other ops.
Launch = Literal["graph", "kernel", "safe"]

EVERY_DEVICE = ("mps", "cpu", "cuda")
_FOREVER = (9999,)


class Platform(NamedTuple):
    """None stands for unknown, and every fault is then assumed."""

    torch: Version
    device: str = "mps"
    macos: Version | None = None
    gpu_family: int | None = None  # 7 is M1, 8 is M2, 9 is M3 and M4.


class Fault(NamedTuple):
    """Calls that go wrong. Those in the table do so although their tensors keep the limits."""

    name: str
    when: str  # A formula: see overrides/formulas.py.
    evidence: str
    cure: str = ""  # A rule, tried before the op's own.
    confirm: str = ""  # A function that has the last word, where a formula cannot say it all.
    since: Version = ()  # Of torch.
    until: Version = _FOREVER  # The first torch without it.
    macos: Sequence[tuple[Version, Version]] = (((), _FOREVER),)  # Pairs of since and until.
    until_gpu_family: int = _FOREVER[0]
    devices: Sequence[str] = ("mps",)

    def affects(self, platform: Platform) -> bool:
        macos = platform.macos and (*platform.macos, 0, 0)
        return (
            platform.device in self.devices
            and self.since <= platform.torch < self.until
            and (not macos or any(since <= macos < until for since, until in self.macos))
            and (platform.gpu_family or 0) < self.until_gpu_family
        )

    def of(self, **terms: str) -> "Fault":
        """The fault, with the blanks in its formula filled for one op."""
        return self._replace(when=self.when.format(**terms))


class Row(NamedTuple):
    """Ops that fail alike, and are cured alike."""

    # A bare name stands for each overload that has a kernel on the device, in place and `out=`
    # too. A name with a dot is that overload alone, whether it has such a kernel or not.
    ops: str
    launches: str  # Such as "graph, 2.13 kernel, 2.14 safe". The last holds for later versions.
    rules: str  # Functions of overrides/rules, tried in turn. After them comes the host.
    evidence: str
    result: str = "numel(operands)"  # A formula for the most elements that a call allocates.
    itemsize: str = "itemsize(first)"  # And for their size.
    faults: Sequence[Fault] = ()
    names: str = ""  # For `patch(ops=...)`, beside each op's own. `stats()` uses the first.
    devices: Sequence[str] = ("mps",)  # Where `patch` guards it without being told its name.
    is_composite: bool = False  # It is replaced whole, above autograd, so its rule differentiates.

    def launch(self, platform: Platform) -> Launch:
        if platform.device != "mps" and not self.is_composite:
            return "graph"  # The user's limits stand in for a Mac's.
        found, *changes = self.launches.split(", ")
        for since, launch in map(str.split, changes):
            if tuple(map(int, since.split("."))) <= platform.torch:
                found = launch
        return cast(Launch, found)
