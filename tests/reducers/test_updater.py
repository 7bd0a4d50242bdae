"""The trainer's optimiser step."""

import pytest
import torch

from dgcn.comm import LocalCommunicator
from dgcn.errors import UsageError
from dgcn.timing import PhaseTimer
from dgcn.train.reducer_flags import UpdateOptions
from dgcn.train.updates import Updater
from tests.reducers.support import assert_close, assert_same_bits, case, loss_share, on_ranks, small_model, whole_loss

SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
ADAM = {"lr": 0.01, "weight_decay": 0.05}


def start(world, **options):
    model = small_model(seed=world.rank)
    return Updater(model, world, UpdateOptions(**options), seed=0), model


def train(updater, model, rank, steps):
    return [updater.step(loss_share(model, rank, step)) for step in steps]


@on_ranks()
def test_momentum_and_weight_decay_apply_exactly_once(world):
    cases = [
        (SGD, "dense"),
        (SGD, "topk:k=9999"),
        (SGD, "sketch:min_numel=9999"),
        (SGD, "true-topk:k=9999,accumulate_error=off"),
        (ADAM, "dense"),
        (ADAM, "topk:k=9999"),
        (ADAM, "true-topk:k=9999"),
    ]
    for options, spec in cases:
        updater, model = start(world, reducer=spec, check_replicas_every=2, **options)
        losses, alone = train(updater, model, world.rank, range(4)), small_model()
        settings = {key: value for key, value in options.items() if key != "optimizer"}
        optimizer = (torch.optim.SGD if options is SGD else torch.optim.Adam)(alone.parameters(), **settings)
        with case(options, spec):
            for step, loss in enumerate(losses):
                optimizer.zero_grad()
                (expected := whole_loss(alone, world, step)).backward()
                optimizer.step()
                assert_close(loss, expected.detach())
            assert_close(model.state_dict(), alone.state_dict())


def test_adams_decay_leaves_coordinates_alone_until_they_are_sent():
    updater, model = start(LocalCommunicator(), reducer="topk:k=1", **ADAM)
    train(updater, model, 0, [0])
    assert (model[0].weight != small_model()[0].weight).sum() == 1


@on_ranks(1, 3)
def test_a_resumed_updater_is_bitwise_identical(world):
    cases = [
        {**ADAM, "reducer": "powersgd", "double_buffer": True, "dense_warmup": 1},
        {**SGD, "reducer": "qsgd-maxnorm", "bucket_mib": 0},
        {**SGD, "reducer": "sketch:p2=2", "aggregate_every": 2, "flush_every": 4, "double_buffer": True},
    ]
    for options in cases:
        unbroken, first, resumed = (start(world, **options) for _ in range(3))
        train(*unbroken, world.rank, range(7))
        train(*first, world.rank, range(3))
        resumed[1].load_state_dict(first[1].state_dict())
        resumed[0].load_state(first[0].shared_state(), [first[0].rank_state()] * world.size)
        train(*resumed, world.rank, range(3, 7))
        for updater, _ in (unbroken, resumed):
            updater.drain()
        with case(options):
            assert_same_bits(resumed[1].state_dict(), unbroken[1].state_dict())
            assert not torch.equal(resumed[1][0].weight, first[1][0].weight)


@on_ranks(1, 2)
def test_a_dense_step_is_one_collective_or_none(world):
    updater, model = start(world)
    before = world.traffic.collectives
    train(updater, model, world.rank, range(3))
    assert world.traffic.collectives - before == 3 * (world.size - 1)
    assert updater.statistics()["bytes_sent"] == world.traffic.sent["gradients"] == 3 * (world.size - 1) * 4 * 280


@on_ranks(2)
def test_overlapped_work_is_timed_as_reduction_and_closing_removes_the_hooks(world):
    model, timer = small_model(), PhaseTimer(world.traffic, world.device)
    updater = Updater(model, world, UpdateOptions(bucket_mib=0), 0, timer)
    train(updater, model, world.rank, [0])
    timer.enabled = True
    train(updater, model, world.rank, [1])
    sending = {name for name, spent in timer.collect().items() if spent.bytes}
    assert sending == {"backward gradient reduction", "gradient reduction"}
    updater.close()
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"momentum": 0.9}, "--momentum needs --optimizer sgd"),
        ({"lr": float("nan")}, "--lr must be a finite number"),
        ({"buckets_in_flight": 0}, "--buckets-in-flight must be"),
        ({"flush_every": 2}, "--flush-every needs a momentum-corrected reducer"),
        ({"reducer": "signum", "aggregate_every": 2}, "would lose gradients"),
        ({"reducer": "sketch", "aggregate_every": 2, "flush_every": 3}, "must be a multiple"),
        ({"reducer": "sketch:aggregate=off"}, "never change"),
        ({"reducer": "sketch:momentum=0.9"}, "--optimizer sgd --momentum 0.9"),
    ],
)
def test_combinations_that_cannot_work_are_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        start(LocalCommunicator(), **options)
