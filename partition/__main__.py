import sys

from dgcn.partition.cli import main

if __name__ == "__main__":
    sys.exit(main())
