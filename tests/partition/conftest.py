import os

import pytest

from tests.partition.helpers import Folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # A busy disk would set the suite's pace.
    return Folder(tmp_path)
