"""The `dgcn partition` command. Only here does partitioning meet the cost model, which loads torch."""

import importlib
import sys
from collections.abc import Sequence

from dgcn.partition.cli import run


def main(argv: Sequence[str] | None = None) -> int:
    return run(argv, lambda *request: importlib.import_module("dgcn.plan.graphs").forecast(*request))


if __name__ == "__main__":
    sys.exit(main())
