"""The `dgcn` command and its subcommands' help."""

import subprocess
import sys

import pytest

import dgcn
from dgcn.__main__ import main

COMMANDS = ["train", "partition", "predict", "plan", "doctor", "report"]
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
