"""The one lock of run folders, stores and the cache, between processes on one host and on several."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from dgcn._util import lock
from dgcn._util.lock import Lock, LockHeldError
from scripts.bench import cold_starts

HOLDER = """
import pathlib, socket, sys
from dgcn._util import lock
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
lock._RENEWAL_SECONDS = 0.02
held = lock.Lock(pathlib.Path(sys.argv[1]), 0)
print(flush=True)
input()
print(held.held)
"""


@contextmanager
def holder_of(path, host=""):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, path, host], text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline()
            yield holder
        finally:
            holder.kill()


@pytest.mark.parametrize("host", ["", "elsewhere"])
def test_a_killed_holder_passes_the_lock_to_one_waiter_at_a_time(tmp_path, monkeypatch, host):
    path, count = tmp_path / "lock", tmp_path / "count"
    with holder_of(path, host) as holder, pytest.raises(LockHeldError, match=f"process {holder.pid} on {host}"):
        Lock(path, patience=0)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1 if host else 1000)

    def increment(_):
        with closing(Lock(path, patience=60)):
            before = int(count.read_text())
            time.sleep(0.01)
            count.write_text(str(before + 1))

    count.write_text("0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(8)))
    assert count.read_text() == "8" and os.listdir(tmp_path) == ["count"]


def test_a_stopped_holder_keeps_the_lock_on_its_own_host(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0)
    with holder_of(tmp_path / "lock") as holder:
        holder.send_signal(signal.SIGSTOP)
        with pytest.raises(LockHeldError):
            Lock(tmp_path / "lock", patience=0.2)


def test_a_holder_that_was_taken_for_dead_knows_it_and_leaves_the_next_one_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    with holder_of(tmp_path / "lock", "elsewhere") as holder:
        holder.send_signal(signal.SIGSTOP)
        with closing(Lock(tmp_path / "lock", patience=10)) as ours:
            holder.send_signal(signal.SIGCONT)
            assert holder.communicate("\n", timeout=60)[0] == "False\n"
            assert ours.held


@pytest.mark.parametrize("how", ["long ago", "copied", "its number reused", "the breaker was killed too"])
def test_a_lock_that_is_plainly_dead_is_not_waited_for(tmp_path, monkeypatch, how):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1000)
    path = tmp_path / "lock"
    with holder_of(path, "elsewhere" * (how == "long ago")) as holder:
        if how == "copied":
            path = shutil.copy(path, tmp_path / "copy")
        elif how == "the breaker was killed too":
            holder.kill()
            with holder_of(tmp_path / "lock+"):
                pass
        else:
            holder.send_signal(signal.SIGSTOP)
            os.waitpid(holder.pid, os.WUNTRACED)
            os.utime(path, (0, time.time() - (700 if how == "long ago" else 200)))
        with closing(Lock(path, patience=0)) as ours:
            assert ours.held


def test_a_link_is_not_followed(tmp_path):
    (tmp_path / "lock").symlink_to(tmp_path / "target")
    with pytest.raises(OSError, match="symbolic links"):
        Lock(tmp_path / "lock", patience=0)
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("flock", ["errno 524", "local to each host"])
def test_one_of_several_hosts_builds_a_cache_entry_whatever_flock_does(tmp_path, flock):
    assert cold_starts.start_cold(tmp_path, flock, hosts=3) == 1
