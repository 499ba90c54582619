"""Run a Python program, unedited, under the patch.

Its child processes are patched too. At the end a table on stderr shows what was taken over.

examples:
  python -m torch_tiled run train.py --epochs 3
  python -m torch_tiled run -m torch.distributed.run --nproc-per-node 2 train.py

exit codes: the program's own, or 2 for wrong usage.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

_STARTUP = Path(__file__).with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--defer] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--defer", action="store_true", help="run it inside torch_tiled.deferred() as well"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="it is a module")
    parser.add_argument(
        "program", nargs=argparse.PARSER, metavar="SCRIPT", help="and then its own arguments"
    )


def run(options: argparse.Namespace) -> NoReturn:
    """Becomes a plain `python`, which startup/sitecustomize.py prepares.

    So nothing about the program needs imitating, and it may still set variables that torch reads
    when it is imported.
    """
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise argparse.ArgumentError(None, "under python -E, -I or -S nothing would be patched")
    folder = tempfile.mkdtemp(prefix="torch_tiled-")
    details = {"pid": os.getpid(), "folder": folder, "defer": options.defer}
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        "TORCH_TILED_RUN": json.dumps(details),
    }
    program = ["-m", *options.program] if options.is_module else options.program
    command = [sys.executable, *_interpreter_options(), *program]
    os.execve(sys.executable, command, os.environ | variables)


def _interpreter_options() -> list[str]:
    """What came before `-m torch_tiled`, such as `-u`. It may be joined to that, as in `-um`."""
    words = sys.orig_argv[1 : 1 - len(sys.argv)]
    if words[-1] == sys.argv[0]:  # The script `torch-tiled`.
        return words[:-1]
    before = "\0".join(words)
    return [word for word in re.sub("m\0?torch_tiled$", "", before).split("\0") if word != "-"]
