from typing import NamedTuple

import pytest

from torch_tiled.cli import main


class Finished(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs a command line in this process."""

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return Finished(code, *capsys.readouterr())

    return run
