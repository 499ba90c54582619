import sys

from torch_tiled.cli import main

if __name__ == "__main__":
    sys.exit(main())
