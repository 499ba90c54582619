"""Prints the requirements of one of the installed package's extras."""

import sys
from importlib.metadata import requires

marker = f'extra == "{sys.argv[1]}"'
for requirement in requires("torch_tiled") or []:
    if marker in requirement:
        print(requirement.replace(marker, 'python_version >= "3"'))
