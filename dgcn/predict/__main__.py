import sys

from dgcn.predict.cli import main

if __name__ == "__main__":
    sys.exit(main())
