"""The one lock of run folders, stores and the cache, with and without `flock`."""

import errno
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest

from dgcn._util.lock import Lock, LockHeldError

HOLDER = """
import fcntl, pathlib, sys
from unittest import mock
from dgcn._util.lock import Lock
if number := int(sys.argv[2]):
    fcntl.flock = mock.Mock(side_effect=OSError(number, "no flock"))
lock = Lock(pathlib.Path(sys.argv[1]), 0)
print(flush=True)
input()
"""


@pytest.fixture(params=[0, errno.ENOSYS, errno.ENOLCK, 524])
def flock_error(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(request.param, "no flock")))
    return request.param


def test_a_killed_holder_passes_the_lock_to_one_waiter_at_a_time(tmp_path, flock_error):
    path, count = tmp_path / "lock", tmp_path / "count"
    command = [sys.executable, "-c", HOLDER, path, str(flock_error)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with pytest.raises(LockHeldError, match=f"process {holder.pid} on "):
            Lock(path, patience=0)
        holder.kill()

    def increment(_):
        with closing(Lock(path, patience=60)):
            before = int(count.read_text())
            time.sleep(0.01)
            count.write_text(str(before + 1))

    count.write_text("0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(8)))
    assert count.read_text() == "8"


def test_the_marker_of_another_host_is_respected_and_named(tmp_path):
    (tmp_path / "lock.held").symlink_to("process 999999999 on elsewhere")
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no flock")),
        pytest.raises(LockHeldError, match=r"on elsewhere; if that has ended, remove .*lock\.held"),
    ):
        Lock(tmp_path / "lock", patience=0)


def test_a_link_is_followed_only_on_request(tmp_path):
    (tmp_path / "lock").symlink_to(tmp_path / "target")
    with pytest.raises(OSError, match="symbolic links"):
        Lock(tmp_path / "lock", patience=0)
    assert not (tmp_path / "target").exists()
    Lock(tmp_path / "lock", patience=0, follow_link=True).close()
    assert (tmp_path / "target").exists()
