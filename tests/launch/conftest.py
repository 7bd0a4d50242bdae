"""Tests that take `site` mostly wait for other processes, so several run at once, in threads.

All that are selected start when pytest reaches the first, and each is reported in its turn. They take no other fixture.
In a parallel run they all go to one worker; see tests/support/selection.py.
"""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.launch.jobs import EPOCHS, SMALL_RUN, Site
from tests.support.commands import read_losses, run_module
from tests.support.ranks import REPOSITORY

_AT_ONCE = 4
_SLURM_PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "ss")


class _Shared:
    """What is made once, by the first test that needs it."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._slurm_lock, self._reference_lock = threading.Lock(), threading.Lock()
        self._slurm = None
        # Copied before the threads start, since pytest and other tests change os.environ while they run.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "OMP_"))}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {**inherited, "PATH": path, "PYTHONPATH": str(REPOSITORY)}

    def reference_losses(self):
        run = self._folder / "reference"
        with self._reference_lock:
            if not run.exists():
                run_module("dgcn.train", *SMALL_RUN, "--epochs", EPOCHS, "--out", run, env=self.environment, check=True)
        return read_losses(run)

    def slurm_configuration(self):
        path = f"{self.environment['PATH']}{os.pathsep}/usr/sbin"
        if os.geteuid() != 0 or not all(shutil.which(program, path=path) for program in _SLURM_PROGRAMS):
            pytest.skip(f"a throwaway Slurm cluster needs root and {', '.join(_SLURM_PROGRAMS)}")
        with self._slurm_lock:
            if self._slurm is None:
                command = [REPOSITORY / "scripts/with_slurm.sh", "sh", "-c", 'echo "$SLURM_CONF"; cat']
                pipe = subprocess.PIPE
                cluster = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self.environment)
                self._slurm = self._stack.enter_context(cluster).stdout.readline().strip()
        assert self._slurm, "the Slurm cluster did not start"
        return self._slurm


@pytest.fixture(scope="session")
def site(request, tmp_path_factory, private_cache):
    """To pytest, the outcome of each test that asks for it. The test itself is called with a `Site` of its own."""

    def run(item, folder):
        with closing(Site(folder, shared)) as own:
            item.obj(site=own, **(item.callspec.params if hasattr(item, "callspec") else {}))

    with ExitStack() as stack:
        shared = _Shared(tmp_path_factory.mktemp("shared"), stack)
        pool = ThreadPoolExecutor(_AT_ONCE)
        stack.callback(pool.shutdown, cancel_futures=True)
        items = [item for item in request.session.items if "site" in item.fixturenames]
        yield {item.nodeid: pool.submit(run, item, tmp_path_factory.mktemp("site")) for item in items}


def pytest_pyfunc_call(pyfuncitem):
    if "site" not in pyfuncitem.funcargs:
        return None
    pyfuncitem.funcargs["site"][pyfuncitem.nodeid].result()
    return True
