"""One field is all that a flag needs: the parser, the checks and every list of flags follow from it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from dgcn._util.arguments import at_least
from dgcn._util.flags import Tag, declared, flag
from dgcn.config import settings
from dgcn.config.model import ModelOptions
from dgcn.config.parser import make_parser
from dgcn.config.run import ProductOptions
from dgcn.config.settings import checked_settings
from dgcn.errors import DataError, UsageError
from dgcn.plan import flags as plan
from dgcn.train import config
from dgcn.train.config import TrainConfig, parse_config


@dataclass(frozen=True)
class WithPanels(ProductOptions):
    most_panels: int = flag(3, "cuts in an exchange", at_least(1, below=9), Tag.STATIONARY | Tag.COST | Tag.ONE_OFF)


@pytest.fixture
def new_flag(monkeypatch):
    """As if `most_panels` were a field of ProductOptions."""
    parts = [WithPanels if part is ProductOptions else part for part in settings.PARTS]
    monkeypatch.setattr(settings, "PARTS", parts)
    monkeypatch.setattr(TrainConfig, "product", property(config._part(WithPanels).func))


def parsed(*flags):
    return parse_config(["--graph", "synthetic", *map(str, flags)])


@pytest.mark.parametrize("parser", [make_parser, plan.make_parser])
def test_a_new_field_is_in_the_help(new_flag, parser):
    assert "--most-panels N cuts in an exchange (3)" in " ".join(parser().format_help().split())


def test_a_new_field_is_checked_alike_when_typed_read_or_passed(new_flag, tmp_path, capfd):
    file, refusal = tmp_path / "flags.json", "takes a whole number of at least 1 and below 9, not"
    file.write_text(json.dumps({"most-panels": 5}))
    assert parsed().product.most_panels == 3
    assert parsed("--most-panels", 4).product.most_panels == 4
    assert parsed("--config", file).product.most_panels == 5

    with pytest.raises(SystemExit):
        parsed("--most-panels", 9)
    assert f"--most-panels {refusal} '9'" in capfd.readouterr().err
    file.write_text(json.dumps({"most-panels": 9}))
    with pytest.raises(DataError, match=f"flags.json: most-panels {refusal} 9"):
        parsed("--config", file)
    with pytest.raises(UsageError, match=f"most_panels {refusal} 9"):
        checked_settings({"most_panels": 9})
    with pytest.raises(UsageError, match=f"--most-panels {refusal} True"):
        WithPanels(most_panels=True)


def test_a_new_fields_tags_take_effect(new_flag):
    assert "most_panels" in parsed().flags() and "most_panels" not in parsed().reproducible_flags()
    with pytest.raises(UsageError, match="classic schedule does not support --most-panels 4"):
        parsed("--most-panels", 4, "--schedule", "classic")


def test_a_flag_of_one_model_is_in_its_architecture_alone():
    options = ModelOptions(model="gat", heads=8)
    assert options.architecture()["heads"] == 8 and "heads" not in ModelOptions().architecture()
    with pytest.raises(UsageError, match="--heads applies to --model gat or gatv2 or transformer, not to sage"):
        replace(options, model="sage")


def test_keywords_give_the_configuration_that_flags_give():
    keywords = {"edges": (Path("a.csv"), "b.csv"), "hidden": np.int64(8), "lr": 1, "bias": False, "grid": "2X3"}
    typed = parse_config(["--edges", "a.csv", "b.csv", "--hidden=8", "--lr=1", "--no-bias", "--grid=2x3"])
    assert json.dumps(TrainConfig(checked_settings(keywords)).checked().flags()) == json.dumps(typed.flags())
    with pytest.raises(UsageError, match="no setting 'hiden'; did you mean 'hidden'"):
        checked_settings({"hiden": 8})


def test_the_declarations_are_consistent():
    flags = settings.training_flags()
    assert len(flags) == sum(len(declared(part)) for part in settings.PARTS), "two parts declare one name"
    for name, each in flags.items():
        assert repr(each.checked(each.default, name)) == repr(each.default)
        assert each.excludes in (None, *flags)
