import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

import torch_tiled
from tests.support.processes import ROOT
from torch_tiled import cli

EXAMPLE = "explain bmm 32x20064x128 32x128x20064 --device mps"


def in_a_process(line, **pipes):
    arguments = [sys.executable, "-m", "torch_tiled", *line.split()]
    return subprocess.run(arguments, cwd=ROOT, text=True, stderr=subprocess.PIPE, **pipes)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help(command, name):
    summary = cli.COMMANDS[name].__doc__.partition("\n")[0]
    for line in ("--help", f"{name} --help"):
        code, out, _ = command(line)
        assert code == 0 and summary in " ".join(out.split())


def test_version(command):
    assert command("--version") == (0, f"torch_tiled {torch_tiled.__version__}\n", "")


@pytest.mark.parametrize("line", ["", "surgeon", "doctor --fast"])
def test_wrong_usage(command, line):
    code, out, err = command(line)
    assert (code, out) == (2, "") and "usage: python -m torch_tiled" in err


def test_ctrl_c_prints_no_traceback(command, monkeypatch):
    monkeypatch.setattr(cli.doctor, "run", Mock(side_effect=KeyboardInterrupt))
    assert command("doctor") == (130, "", "")


def test_a_plan_for_mps_on_any_machine():
    done = in_a_process(EXAMPLE, stdout=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, "")
    assert "bmm on mps" in done.stdout and "32 batch x 20064 rows" in done.stdout
    assert sys.platform == "darwin" or "has no mps device" in done.stdout


def test_a_closed_pipe_prints_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = in_a_process(EXAMPLE, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")
