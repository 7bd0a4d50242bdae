"""Traces of models, against what is known by hand and against each other."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch

from dgcn.config.model import ATTENTION, LABEL_MODELS, ModelOptions
from dgcn.cost.trace import trace_model
from dgcn.cost.workload import products
from dgcn.nn import GCN
from dgcn.runs.models import keeps_features, make_model
from dgcn.runs.workload import workload_of
from tests.plan.models import HandWritten


def still_held(operations):
    columns = Counter()
    for operation in operations:
        if operation.kind in ("matrix", "selection"):
            columns[operation.reach] += operation.width
    return {reach: width for reach, width in columns.items() if width}


@pytest.mark.parametrize("keep_features", [False, True])
def test_a_gcn_aggregates_on_the_narrow_side_and_keeps_only_its_features(keep_features):
    trace = trace_model(GCN(10, 8, 3, 4), 10, keep_features=keep_features)
    found = [(product.reach, product.width, product.transposed) for product in products(trace.step)]
    assert found == [(1, 8, False), (0, 4, False), (0, 4, True), (1, 8, True)]
    assert [(product.reach, product.width) for product in products(trace.setup)] == [(None, 10)]
    assert trace.parameters == 11 * 8 + 9 * 8 + 9 * 4
    assert still_held(trace.setup) == {None: 20 if keep_features else 10, 2: 10}
    assert still_held(trace.step) == still_held(trace.evaluation) == {}


def test_a_reach_too_far_for_a_byte_counts_as_the_whole_graph():
    reaches = {product.reach for product in products(trace_model(GCN(2, 2, 300), 2).step)}
    assert {None, 0, 200} <= reaches and max(reaches - {None}) < 254


def test_tracing_changes_neither_the_model_nor_the_random_state():
    model = HandWritten(7, 3, 2).eval()
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    trace_model(model, 7)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", [name for name in LABEL_MODELS if name not in ATTENTION])
@pytest.mark.parametrize(("features", "hidden", "classes"), [(9, 6, 3), (3, 6, 9), (6, 6, 1)])
def test_a_narrow_stand_in_has_the_trace_of_the_model_itself(name, features, hidden, classes):
    flags = {"model": name, "layers": 3, "hidden": hidden, "norm": "batch" if classes == 9 else "layer"}
    options = ModelOptions(**flags)
    model = make_model(options, features, classes, seed=0)
    with mock.patch("dgcn.runs.workload.make_model", wraps=make_model) as made:
        trace = workload_of(flags, features, classes).trace
    stand_in, understudy = (call.args[0].hidden for call in made.call_args_list)
    assert stand_in != hidden and understudy == 1
    rehearsed, real = ({(each.reach, each.transposed) for each in products(s)} for s in (trace.rehearsal, trace.step))
    assert rehearsed == real
    assert trace == trace_model(model, features, keep_features=keeps_features(options))


def test_a_model_with_widths_of_its_own_is_traced_at_full_size():
    def make(options, features, classes, seed):
        return HandWritten(features, options.hidden, classes)

    with mock.patch("dgcn.runs.workload.make_model", make):
        assert workload_of({"hidden": 5}, 7, 2).trace == trace_model(HandWritten(7, 5, 2), 7, keep_features=False)
