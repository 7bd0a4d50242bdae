"""The command line of `dgcn cache`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from dgcn._util.arguments import Value
from dgcn._util.flags import Settings, command_parser, declared, flag
from dgcn.launch import Parser, run_alone


@dataclass(frozen=True)
class _CacheOptions(Settings):
    clear: Sequence[str] | None = flag(
        None, "remove these: names from the list, set-up, stores, downloads, checksums or all", Value("NAME").many()
    )


def main(argv: Sequence[str] | None = None) -> int:
    about = "List what the cache holds, or remove some of it."
    arguments = command_parser(Parser, "cache", "[--clear NAME ...]", about, declared(_CacheOptions)).parse_args(argv)

    def body() -> int:
        from dgcn.cache.contents import clear, show

        clear(arguments.clear) if arguments.clear else show()
        return 0

    return run_alone(body)


if __name__ == "__main__":
    sys.exit(main())
