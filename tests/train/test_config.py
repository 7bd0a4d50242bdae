import json
import sys

import pytest

from dgcn.errors import DataError
from dgcn.train.cli import main
from dgcn.train.config import parse_config

SETTINGS = {"graph": "synthetic", "hidden": 16, "lr": 0.005, "bias": False, "grid": "2x3"}


def configured(tmp_path, content, *flags, name="config.json"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_config(["--config", str(tmp_path / name), *flags]).flags()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_settings_and_flags_override_it(tmp_path, encoding):
    flags = configured(tmp_path, json.dumps(SETTINGS).encode(encoding), "--hidden", "32")
    assert {name: flags[name] for name in SETTINGS} == SETTINGS | {"hidden": 32}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TOML needs Python 3.11")
def test_toml_takes_the_flags_own_spelling(tmp_path):
    flags = configured(tmp_path, 'graph = "synthetic"\r\nweight-decay = 5e-4\r\n', name="config.toml")
    assert flags["weight_decay"] == 5e-4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"hiden": 16}', "did you mean 'hidden'"),
        ('{"hidden": 16.5}', "hidden takes a whole number"),
        ('{"lr": "n/a"}', "lr takes a finite number of at least 0, not 'n/a'"),
        ('{"threads": 1.5}', "threads takes a whole number of at least 1, not 1.5"),
        ('{"hidden": 16, "hidden": 32}', "set twice"),
        ('{"weight-decay": 1, "weight_decay": 2}', "set twice"),
        ('{"bias": "false"}', "true or false"),
        ('{"schedule": "fast"}', "one of stationary, classic"),
        ("[16]", "settings by name"),
        ('{"hidden": 16', "not a JSON"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        configured(tmp_path, content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hidden", "0"], "--hidden"),
        (["--dropout", "1"], "below 1"),
        (["--dropout", "nan"], "--dropout"),
        (["--grid", "2by2"], "ROWSxCOLUMNS"),
        (["--hiden", "16"], "--hiden"),
        (["--resume"], "--resume needs --out"),
        (["--patience", "3", "--eval-every", "0"], "--patience needs validation"),
    ],
)
def test_a_bad_flag_is_one_line(flags, message, capfd):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["--graph", "synthetic", *flags]))
    (line,) = capfd.readouterr().err.splitlines()
    assert stopped.value.code != 0
    assert message in line
