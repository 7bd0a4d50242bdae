"""What a bare name sends, and what it sent in runs of format 1. The accuracy is measured in scripts/bench."""

import pytest
import torch

from dgcn.config.updates import UpdateOptions
from dgcn.reducers import make_reducer
from dgcn.reducers.presets import PRESETS
from dgcn.reducers.spec import format_1_spec
from dgcn.train.updates import Updater
from tests.reducers.support import (
    assert_close,
    assert_same_bits,
    case,
    gaussian,
    gradients,
    loss_share,
    on_ranks,
    reduce_one,
    small_model,
    summed,
    top_k,
)

SPARING = [preset.name for preset in PRESETS if preset.floors]
FLOORED = [preset.name for preset in PRESETS if "min_k" in preset.floors]

# Both tables were printed by release 0.1, from the two functions below them.
# fmt: off
RELEASED_BYTES = {
    "randk-maxnorm": 111864, "randk-twoscale": 167780, "topk": 671088, "topk-ratio": 671088, "topk-flat": 671088,
    "topk-flat-ratio": 671088, "topk-ring": 784528, "true-topk": 33554432, "local-topk": 671088, "pkk": 1677720,
    "randk": 335544,
}
RELEASED_LOSSES = {
    "qsgd-trunc": 0.035538,
    "randk-maxnorm": 0.830009, "randk-twoscale": 0.830009, "topk": 0.302454, "topk-ratio": 0.302454,
    "topk-flat": 0.493942, "topk-flat-ratio": 0.493942, "topk-ring": 0.029923, "powersgd": 0.033097,
    "sketch": 0.314163, "true-topk": 0.154495, "local-topk": 0.139996, "pkk": 0.154495, "randk": 0.31282,
    "signum": 0.047459, "sketch:k=50": 0.004662, "SketchedSGD:p2=2": 0.260878, "RankK:r=2": 0.053208,
    "randk:k=100": 0.015672,
}
# fmt: on


def bytes_of_a_large_step(world, name):
    reducer = make_reducer(name, world)
    reducer.reduce({"x": gaussian((2048, 2048), world.rank)})
    sent = torch.tensor([reducer.bytes_sent])
    world.all_reduce(sent, kind="control").wait()
    return sent.item()


def fifth_loss(world, spec):
    model = small_model()
    updater = Updater(model, world, UpdateOptions(reducer=spec, lr=0.05, weight_decay=0.05), seed=0)
    return [updater.step(loss_share(model, world.rank, step)) for step in range(5)][-1].item()


@on_ranks(2)
def test_the_floor_adds_no_bytes_to_a_large_gradient(world):
    """Only presets with a floor on k could. test_presets.py pins the others' sizes on smaller tensors."""
    assert set(RELEASED_BYTES) == set(FLOORED) - {"sketch"}
    for name, most in RELEASED_BYTES.items():
        assert bytes_of_a_large_step(world, name) <= most, name


@on_ranks(2)
def test_a_format_1_spec_trains_as_it_did(world):
    assert {*FLOORED, "powersgd", "qsgd-trunc", "signum"} <= set(RELEASED_LOSSES)
    for spec, loss in RELEASED_LOSSES.items():
        assert fifth_loss(world, format_1_spec(spec)) == pytest.approx(loss, abs=2e-5), spec
    for spec in ("gone.py:Mine:k=3", "gone.Mine", "my-plugin:k=3"):
        assert format_1_spec(spec) == spec


@on_ranks(2)
def test_a_bare_name_keeps_enough_of_a_middling_tensor(world):
    """Both ranks have the same gradient, so they choose the same coordinates."""
    for name in FLOORED:
        with case(name):
            sent = reduce_one(name, world, 5 + gaussian((64, 512))).count_nonzero()
            assert sent == (16384 if name.startswith("randk") else 2048)


@on_ranks(2)
def test_a_bare_name_that_drops_small_values_sums_small_tensors_exactly(world):
    """The tiny gradients of a nearly dead unit are what Adam revives it with."""
    shapes = {"first": (16, 1023), "bias": (16,), "last": (7, 16)}
    inputs = [{name: x**9 for name, x in gradients(rank, 0, shapes).items()} for rank in range(2)]
    assert len(SPARING) == 17
    for name in SPARING:
        with case(name):
            assert_same_bits(make_reducer(name, world).reduce(inputs[world.rank]), summed(inputs))


def test_a_size_that_is_spelled_out_has_no_floor():
    x = 5 + gaussian((64, 512))
    sizes = {"topk-ring:block=64": 2048, "topk-ring:block=128": 1024, "topk-ring:k=4": 256, "topk:k=none": 327}
    sizes |= dict.fromkeys(["topk-ratio:ratio=0.01", "topk-flat-ratio:ratio=0.01"], 327)
    sizes |= {f"{name}:k=50": 50 for name in FLOORED if not name.endswith(("ratio", "ring"))}
    assert {spec: reduce_one(spec, None, x).count_nonzero() for spec in sizes} == sizes
    for spec in ("topk:k=5", "topk-ratio:ratio=0.5", "powersgd:rank=4", "qsgd-trunc:bits=8"):
        assert not torch.equal(reduce_one(spec, None, x[:8, :8]), x[:8, :8]), spec


@on_ranks(2)
def test_the_sketch_gives_exact_values_and_never_costs_more_than_dense(world):
    for rows, found in ((16, 2048), (64, 20)):
        x, reducer = gaussian((rows, 1433)) ** 3, make_reducer("sketch", world)
        total = reducer.reduce({"x": x})["x"]
        assert torch.equal(total, 2 * x * (total != 0))
        assert total[top_k(x, found) != 0].all()
        assert reducer.bytes_sent == min(x.nbytes, 4 * 2048 * (5 * 4 + 4))


@on_ranks(2)
def test_powersgd_passes_four_directions_in_a_step(world):
    x = gaussian((16, 4), 0) @ gaussian((4, 1433), 1)
    assert_close(reduce_one("powersgd", world, x), 2 * x, 1e-3)


@on_ranks(1, 2)
def test_adams_decay_leaves_coordinates_alone_until_they_are_sent(world):
    for name in ("topk-flat", "randk-maxnorm", "sketch", "true-topk", "local-topk", "pkk", "randk"):
        model = small_model()
        updater = Updater(model, world, UpdateOptions(reducer=f"{name}:k=3", weight_decay=0.05), seed=0)
        updater.step(loss_share(model, 0))
        first = small_model()
        moved = sum((model[at].weight != first[at].weight).sum() for at in (0, 2, 4))
        assert 1 <= moved <= 3, name


def test_signum_votes_on_adams_decay_too():
    model, first = small_model(), small_model()
    updater = Updater(model, make_reducer().group, UpdateOptions(reducer="signum", weight_decay=0.05), seed=0)
    updater.step(0 * loss_share(model, 0))
    assert_close(model[0].weight, first[0].weight - 0.01 * first[0].weight.sign())
