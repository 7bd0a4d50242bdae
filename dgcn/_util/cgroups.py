"""The Linux control groups that limit this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and those above it, in cgroup v2 and in v1's hierarchy of `controller`."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))
