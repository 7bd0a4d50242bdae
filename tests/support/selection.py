"""Which tests `--quick` runs, and which share a worker in a parallel run."""

import os
import re
from collections import defaultdict

import psutil
import pytest

QUICK_TESTS_PER_FILE = 3
_MOST_WORKERS = 8
_BYTES_PER_WORKER = 3 * 2**30
"""Each worker has a pool of ranks of its own."""


def pytest_addoption(parser):
    text = f"run one case of the first {QUICK_TESTS_PER_FILE} tests of each file, without cluster and gpu tests"
    parser.addoption("--quick", action="store_true", help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    if config.option.capture == "no":  # workers cannot pass on what tests print
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores, psutil.virtual_memory().available // _BYTES_PER_WORKER, _MOST_WORKERS)
    return workers if workers > 1 else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "mpi" in re.split(r"[\W_]", item.name):  # its ranks need mpirun
            item.add_marker("cluster")
        # A file stays on one worker, which builds its fixtures once. So do all cluster tests, since they share one
        # Slurm cluster, one MPI pool and the threads of the `site` fixture.
        alone = item.get_closest_marker("cluster") or "site" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("cluster" if alone else item.nodeid.partition("::")[0]))
    if config.option.quick:
        chosen = set(_quick_sample(items))
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def _quick_sample(items):
    """A sample that grows only with the number of files. So a file should open with its broadest tests."""
    files = defaultdict(lambda: defaultdict(list))
    for item in items:
        if not item.get_closest_marker("cluster") and not item.get_closest_marker("gpu"):
            files[item.path][item.originalname].append(item)
    for tests in files.values():
        for cases in list(tests.values())[:QUICK_TESTS_PER_FILE]:
            yield cases[1] if len(cases) > 1 else cases[0]  # the first case is often the trivial one, on one rank
