"""Installed copies train from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import read_losses

CHECKOUT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A fresh git repository of what is needed to build, so that no build product comes along."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("repository")
    for name in ("dgcn", "partition", "kernels"):
        shutil.copytree(CHECKOUT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"], ["clean", "-qfdx"]):
        subprocess.run([*git, *step], cwd=folder, check=True, timeout=60)
    return folder


def install_and_train(requirement, folder, **variables):
    site = folder / "site"
    environment = os.environ | {"PYTHONPATH": str(site), "DGCN_CACHE": str(folder / "cache"), **variables}
    options = {
        "cwd": folder,
        "env": environment,
        "check": True,
        "timeout": 240,
        "text": True,
        "stdout": subprocess.PIPE,
    }
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], **options)
    assert [path.name for path in site.iterdir() if path.name != "bin" and path.suffix != ".dist-info"] == ["dgcn"]
    locate = "import dgcn.partition; print(dgcn.partition.__file__)"
    assert Path(subprocess.run([sys.executable, "-c", locate], **options).stdout).is_relative_to(site)

    flags = ["--graph", "synthetic", "--nproc", "2", "--device", "cpu", "--epochs", "5", "--out", "run"]
    output = subprocess.run([site / "bin" / "dgcn", "train", *flags], **options).stdout
    losses = read_losses(folder / "run")
    assert losses[-1] < losses[0]
    return json.loads((folder / "run" / "summary.json").read_text())["kernel"], output


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_wheel_built_from_the_source_archive_trains_on_the_native_kernel(repository, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository]
    subprocess.run(build, check=True, timeout=280)
    (wheel,) = tmp_path.glob("*.whl")
    assert install_and_train(wheel, tmp_path)[0] == "native"


def test_a_git_install_without_a_compiler_or_mpi_trains_on_the_torch_kernel(repository, tmp_path):
    absent = {"CC": "absent-cc", "CXX": "absent-c++", "MPI4PY_LIBMPI": str(tmp_path / "absent-libmpi.so")}
    kernel, output = install_and_train(f"git+{repository.as_uri()}", tmp_path, **absent)
    assert kernel == "torch"
    assert "slower" in output
