"""What tests ask of files and file systems."""

import os
import stat

import pytest


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def require_attributes(folder):
    try:
        os.setxattr(folder, "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("needs a file system with extended attributes")
