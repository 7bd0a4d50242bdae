"""A file that replaces another is never easier to read than that one."""

import os
import struct
from unittest import mock

import pytest

from dgcn._util.files import replacing, write_atomically
from tests.support.files import mode_of


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666])
def test_the_mode_is_kept_and_the_new_file_is_private_until_then(path, mode):
    path.chmod(mode)
    with replacing(path) as file:
        assert mode_of(file.fileno()) & 0o077 == 0
        file.write(b"new")
    assert (mode_of(path), path.read_text()) == (mode, "new")


def test_a_new_file_follows_the_umask(path):
    write_atomically(path.with_name("new"), b"")
    assert mode_of(path.with_name("new")) == mode_of(path)


def test_a_link_stays_and_leads_to_the_new_content(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path.name)
    write_atomically(link, b"new")
    assert (link.is_symlink(), mode_of(path), path.read_text()) == (True, 0o600, "new")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file away")
def test_the_group_is_kept_or_loses_its_rights(path):
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 5678, 0o640)
    with mock.patch("os.fchown", side_effect=PermissionError):
        write_atomically(path, b"newer")
    assert mode_of(path) == 0o600


def test_an_access_list_is_kept_and_the_folder_s_default_is_not_added(path):
    # The owner, one other user who may read, the group, the mask and the rest, as the kernel stores them.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path.parent, "system.posix_acl_default", acl)
    except (AttributeError, OSError):
        pytest.skip("needs a file system with access lists")
    write_atomically(path, b"new")
    assert "system.posix_acl_access" not in os.listxattr(path)
    os.removexattr(path.parent, "system.posix_acl_default")
    os.setxattr(path, "system.posix_acl_access", acl)
    write_atomically(path, b"newer")
    assert os.getxattr(path, "system.posix_acl_access") == acl
