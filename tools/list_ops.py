"""Writes docs/ops.md and the table of docs/deferred.md. Run it after changing a table."""

import re
from collections import defaultdict
from pathlib import Path

from torch_tiled import table
from torch_tiled.table.deferral import DEFERRALS, RULES, deferral_of, start_of

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
DEFERRED = PAGE.with_name("deferred.md")
OLDEST, NEWEST = 10, 16  # The minor versions of torch 2 that the evidence covers.
INTRODUCTION = f"""# Guarded ops

`tools/list_ops.py` generates this page from `torch_tiled/table`, which also holds the evidence.

The names are those of `patch(ops=...)` and `TORCH_TILED_EXCLUDE`. Each stands for an op with its
in-place, `out=` and gradient forms, and is listed more than once if these differ. Ops that torch
builds from these, such as `einsum` or `cross_entropy`, are covered through them. A torch newer than
2.{NEWEST} counts as 2.{NEWEST}, and unlisted ops that it adds are guarded as `other`.
Deferred results have [a table of their own](deferred.md#ops-that-have-a-rule).

| Ops | Unsafe past the limits | Faults below the limits |
|---|---|---|
"""
HOST = "\n## Ops with no rule\n\nPast the limits these [run on the CPU](patch.md#the-host): "


def unsafe_in(row: table.Row) -> str:
    minors = range(OLDEST, NEWEST + 1)
    unsafe = [minor for minor in minors if row.launch(table.Platform((2, minor))) != "safe"]
    if len(unsafe) in (0, len(minors)):
        return "Always" if unsafe else "Never"
    return f"Up to 2.{unsafe[-1]}" if unsafe[0] == OLDEST else f"In 2.{unsafe[0]}"


def names_in(row: table.Row) -> set[str]:
    return {table.names_of(op, row)[0] for op in row.ops.split()}


def listed(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def page() -> str:
    groups, on_host = defaultdict[tuple[str, str], set[str]](set), set[str]()
    for row in table.ROWS:
        names = names_in(row)
        faults = ", ".join(dict.fromkeys(fault.name for fault in row.faults))
        if faults or (row.rules and unsafe_in(row) != "Never"):
            groups[faults, unsafe_in(row)] |= names
        if not row.rules and unsafe_in(row) != "Never":
            on_host |= names
    tiled = {name for row in table.ROWS if row.rules for name in names_in(row)}
    rows = [f"| {listed(groups[key])} | {key[1]} | {key[0]} |\n" for key in sorted(groups)]
    return f"{INTRODUCTION}{''.join(rows)}{HOST}{listed(on_host - tiled)}.\n"


def deferral_table() -> str:
    """Families of names are one pattern, and the inner forms of an op are left out."""
    kinds = {rule: about for about, rules in DEFERRALS.items() for rule in rules}
    ops = [op.removesuffix(".default") for row in table.ROWS for op in row.ops.split()]
    ops += [op for op in RULES if "." not in op]
    groups = {about: dict[str, bool]() for about in DEFERRALS}
    for op in filter(deferral_of, ops):
        names, row = groups[kinds[deferral_of(op)[0]]], table.row_of(op)
        name = table.names_of(op, row)[row is table.UNKNOWN]
        name = "*_copy" if re.search("(?<!index)_copy$", name) else name
        name = re.sub(r"(?<=^linalg_)(?!cross).+|(?<=^new_).+|[123]d$", "*", name)
        if not re.search("_backward|^cudnn|^distance|_with_indices|_impl|_legit|_interface", op):
            names[name] = names.get(name, False) or bool(start_of(op))
    cells = {
        about: ", ".join(f"**`{n}`**" if names[n] else f"`{n}`" for n in sorted(names))
        for about, names in groups.items()
    }
    cells["Pointwise"] = "All, with casts and copies. **Any that broadcasts**"
    return "| Kind | Ops |\n|---|---|\n" + "".join(f"| {k} | {v} |\n" for k, v in cells.items())


def pages() -> dict[Path, str]:
    written, mark, _ = DEFERRED.read_text(encoding="utf-8").partition("-->\n")
    return {PAGE: page(), DEFERRED: f"{written}{mark}\n{deferral_table()}"}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
