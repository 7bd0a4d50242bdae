import sys

from dgcn.train.cli import main

if __name__ == "__main__":
    sys.exit(main())
