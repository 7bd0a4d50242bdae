"""The `dgcn` command and its subcommands' help."""

import os
import subprocess
import sys

import pytest

import dgcn
from dgcn.__main__ import main
from tests.support.commands import read_losses, run_module

COMMANDS = ["train", "partition", "predict", "plan", "doctor", "report", "sweep", "evaluate", "export", "cache"]
ALL_HELP = """
import contextlib, sys
from dgcn.__main__ import main
for name in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
print("heavy:", *sorted({"torch", "matplotlib", "pyarrow", "scipy", "mpi4py"} & set(sys.modules)))
"""


@pytest.mark.parametrize("arguments", [[], ["--help"], ["help"]])
def test_help_lists_every_command(capsys, arguments):
    assert main(arguments) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert sorted(listed) == sorted(COMMANDS)


def test_every_command_has_help_that_loads_nothing_heavy():
    output = subprocess.check_output([sys.executable, "-c", ALL_HELP, *COMMANDS], text=True, timeout=60)
    assert [line.split()[2] for line in output.splitlines() if line.startswith("usage: dgcn ")] == COMMANDS
    assert output.endswith("heavy:\n")


def test_the_version_is_shown(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"dgcn {dgcn.__version__}\n"


def test_a_misspelt_command_gets_a_suggestion(capsys):
    assert main(["trian"]) == 2
    assert capsys.readouterr().err == "error: there is no command 'trian'; did you mean train?\n"


def unread(folder, *arguments):
    """Runs a command whose reader has left, as in `dgcn ... | head`."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-m", "dgcn", *arguments]
        finished = subprocess.run(command, cwd=folder, stdout=closed, stderr=subprocess.PIPE, text=True, timeout=120)
    assert finished.returncode == 0 and "pipe" not in finished.stderr, finished.stderr


def test_commands_finish_their_work_when_nobody_reads_their_output(tmp_path):
    unread(tmp_path, "--version")
    unread(tmp_path, "partition", "--graph", "synthetic", "--out", "store")
    unread(tmp_path, "plan", "--graph", "store", "--ranks", "2")
    unread(tmp_path, "train", "--graph", "store", "--epochs", "3", "--device", "cpu", "--out", "run")
    unread(tmp_path, "predict", "--run", "run", "--device", "cpu", "--out", "classes.csv")
    assert len(read_losses(tmp_path / "run")) == 3
    assert len((tmp_path / "classes.csv").read_text().splitlines()) == 4001


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (tmp_path / "zo\xeb.csv").write_text("1,0\n1,2\n")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    finished = run_module("dgcn.partition", "--edges", tmp_path / "zo\xeb.csv", env=environment)
    assert finished.returncode == 0 and "zo\\xeb.csv" in finished.stdout
