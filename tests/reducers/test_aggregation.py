"""Buckets, overlap, double buffering, headers, groups and failures."""

import logging
import time
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist

from dgcn.errors import CommunicationError, DataError, DgcnError, UsageError
from dgcn.reducers import Aggregator, Compressor, Header, Result, Sum, make_reducer
from dgcn.reducers.step import select_state
from tests.reducers.support import (
    SHAPES,
    assert_close,
    assert_replicas_agree,
    assert_same_bits,
    case,
    default_group,
    exact_sum,
    gradients,
    grads_of,
    loss_share,
    memory,
    on_ranks,
    reduce_one,
    small_model,
    summed,
    whole_loss,
)


def take_step(aggregator, model, rank, step, header=None):
    model.zero_grad()
    aggregator.begin(header)
    loss_share(model, rank, step).backward()
    return aggregator.finish()


def expected_gradients(world, step):
    model = small_model()
    whole_loss(model, world, step).backward()
    return grads_of(model)


@on_ranks(mpi=True)
def test_overlapped_equals_synchronous(world):
    for spec in ("dense", "qsgd-twoscale", "qsgd-elias", "powersgd:rank=1", "topk-ring:k=4", "topk-flat:k=3"):
        runs = {}
        for overlap in (True, False):
            model, reducer = small_model(), make_reducer(spec, world, bucket_bytes=0)
            aggregator = Aggregator(model, reducer, overlap=overlap)
            take_step(aggregator, model, world.rank, 0)
            model.zero_grad()
            aggregator.begin()
            loss_share(model, world.rank, 1).backward()
            early = overlap and world.size > 1 and spec != "topk-flat:k=3"
            assert reducer.statistics()["free_slots"] == (0 if early else 4)
            runs[overlap] = aggregator.finish().gradients
            assert reducer.statistics()["most_in_flight"] <= 4
        with case(spec):
            assert_same_bits(runs[True], runs[False])
            if spec == "dense":
                assert_close(runs[True], expected_gradients(world, 1))


@on_ranks()
def test_equal_sized_gradients_may_arrive_in_any_order(world):
    model = torch.nn.ParameterDict({name: torch.zeros(5, 5) for name in "abcde"})
    shapes = dict.fromkeys(model, (5, 5))
    aggregator = Aggregator(model, make_reducer("topk:k=25", world, bucket_bytes=0))
    for step in range(3):
        own = list(gradients(world.rank, step, shapes).items())
        turn = step * world.rank % 5
        aggregator.begin()
        for name, gradient in own[turn:] + own[:turn]:
            aggregator.submit(name, gradient)
        with pytest.raises(UsageError, match="twice"):
            aggregator.submit("a", own[0][1])
        with pytest.raises(UsageError, match="'z' is not a trainable parameter"):
            aggregator.submit("z", own[0][1])
        assert_close(aggregator.finish().gradients, exact_sum(world, step, shapes))
    assert aggregator.statistics()["overlapping"] == (world.size > 1)


@on_ranks(2, 3)
def test_overlap_is_dropped_if_backward_communicates_at_different_places(world):
    model = torch.nn.ParameterDict({name: torch.zeros(5) for name in "ab"})
    aggregator = Aggregator(model, make_reducer("dense", world, bucket_bytes=0))
    for _ in range(2):
        aggregator.begin()
        for action in ("submit", "barrier")[:: 1 if world.rank else -1]:
            aggregator.submit("b", torch.ones(5)) if action == "submit" else world.barrier()
        assert aggregator.finish().gradients["b"].tolist() == [world.size] * 5
    assert not aggregator.statistics()["overlapping"]


@on_ranks(mpi=True)
def test_double_buffering_delays_every_step_by_one(world):
    for spec in ("dense", "powersgd:rank=1", "pkk:k=2,momentum=0.5"):
        results = {}
        for delayed in (False, True):
            model = small_model()
            aggregator = Aggregator(model, make_reducer(spec, world, bucket_bytes=600), double_buffer=delayed)
            headers = [Header(samples=0 if step == 1 else 4, loss=float(step)) for step in range(4)]
            results[delayed] = [take_step(aggregator, model, world.rank, *each) for each in enumerate(headers)]
            results[delayed].append(aggregator.drain())
        assert results[True].pop(0) is None and results[False].pop() is None
        for step, (late, prompt) in enumerate(zip(results[True], results[False], strict=True)):
            with case(spec, step):
                assert_same_bits(late.gradients, prompt.gradients)
                assert bool(late.gradients) == (step != 1)
                assert late.header.loss == prompt.header.loss == (step != 1) * step * world.size


@on_ranks()
def test_a_double_buffered_step_is_saved_and_blocks_resets(world):
    def start():
        model = small_model()
        return Aggregator(model, make_reducer("topk:k=1", world), double_buffer=True), model

    unbroken, resumed = start(), start()
    take_step(*unbroken, world.rank, 0, Header(samples=4, loss=0.5, metrics={"hits": (1.0, 2)}))
    with pytest.raises(UsageError, match="pending"):
        unbroken[0].reset()
    with pytest.raises(UsageError, match="pending"):
        unbroken[0].reducer.bucket_bytes = 0
    state = unbroken[0].state_dict()
    resumed[0].load_state_dict(state)
    ours, theirs = (take_step(*run, world.rank, 1) for run in (resumed, unbroken))
    assert ours.header == theirs.header
    assert_same_bits(ours.gradients, theirs.gradients)
    assert_same_bits(resumed[0].drain().gradients, unbroken[0].drain().gradients)
    unbuffered = Aggregator(small_model(), make_reducer("topk:k=1", world))
    unbuffered.load_state_dict(state)
    with pytest.raises(UsageError, match="drain them first"):
        unbuffered.begin()
    assert_same_bits(unbuffered.drain().gradients, theirs.gradients)
    assert memory(unbroken[0].reducer)
    unbroken[0].reset()
    assert not memory(unbroken[0].reducer)


@on_ranks()
def test_headers_are_summed_exactly_and_a_rank_without_samples_adds_nothing(world):
    model, size, big = small_model(), world.size, 2**40 + 1
    aggregator = Aggregator(model, make_reducer("dense", world))
    before = world.traffic.collectives
    header = take_step(aggregator, model, world.rank, 0, Header(big, world.rank, 0.25, {"hits": (1.5, 3)})).header
    assert header == Header(size * big, sum(range(size)), size * 0.25, {"hits": (size * 1.5, size * 3)})
    assert world.traffic.collectives - before == (size > 1)

    model.zero_grad()
    aggregator.begin(Header(0, loss=torch.nan) if world.rank else Header(4, loss=2.0))
    (loss_share(model, 0) * (torch.nan if world.rank else 1)).backward()
    result, alone = aggregator.finish(), small_model()
    loss_share(alone, 0).backward()
    assert result.header == Header(4, loss=2.0)
    assert_close(result.gradients, grads_of(alone))
    assert not aggregator.apply(take_step(aggregator, model, world.rank, 0, Header(0)))


@on_ranks()
def test_a_missing_gradient_is_zeros_and_a_frozen_parameter_is_left_out(world):
    for spec in ("dense", "topk-flat:k=9999", "sketch:k=9999,p2=1,columns=9,compress_biases"):
        model = torch.nn.ParameterDict({name: torch.ones(2, 2) for name in ("a", "b", "c", "frozen")})
        model["frozen"].requires_grad_(False)
        aggregator = Aggregator(model, make_reducer(spec, world, bucket_bytes=0))
        for _ in range(2):
            model.zero_grad()
            aggregator.begin()
            (model["a"] + (2 * model["b"] if world.rank else 0) + 3 * model["c"] + model["frozen"]).sum().backward()
            sums = {name: total.unique().item() for name, total in aggregator.finish().gradients.items()}
            assert sums == {"a": world.size, "b": 2 * (world.size - 1), "c": 3 * world.size}
            assert aggregator.unused == ([] if world.rank else ["b"])
        assert aggregator.statistics()["unused_steps"] == ({} if world.rank else {"b": 2})


@on_ranks(2, 3, 4)
def test_reduce_takes_none_for_zeros_and_names_a_disagreement(world):
    reducer = make_reducer("topk-flat:k=9999", world)
    for step in range(2):
        own = gradients(world.rank, step) | ({"first.weight": None} if world.rank == step else {})
        expected = exact_sum(world, step)
        expected["first.weight"] -= gradients(step, step)["first.weight"]
        assert_close(reducer.reduce(own), expected)
    with pytest.raises(UsageError, match="no rank has a gradient for y"):
        reducer.reduce({"y": None})
    with pytest.raises(
        UsageError, match=r"""tensor 'x' is "torch.float32\[1\]" on rank 0, but "torch.float32\[2\]" on rank 1"""
    ):
        reducer.reduce({"x": torch.ones(world.rank + 1)})
    with pytest.raises(UsageError, match=r"missing on ranks? 1"):
        reducer.reduce({} if world.rank else {"x": torch.ones(1)})
    with pytest.raises(UsageError, match="bits is 4 on rank 0, but 5 on rank 1"):
        reduce_one(f"qsgd:bits={4 + world.rank}", world, torch.ones(3))
    assert_close(reducer.reduce(gradients(world.rank)), exact_sum(world))


@on_ranks()
def test_replicas_start_equal_and_the_check_names_a_changed_parameter(world):
    model = small_model(seed=world.rank).append(torch.nn.BatchNorm1d(3))
    model[-1].running_mean += world.rank
    model[-1].num_batches_tracked += world.rank
    aggregator = Aggregator(model, make_reducer("dense", world))
    assert_same_bits(model.state_dict(), small_model().append(torch.nn.BatchNorm1d(3)).state_dict())
    aggregator.check_replicas()
    if world.size > 1:
        if world.rank == world.size - 1:
            model[2].weight.data[3, 4] = torch.nextafter(model[2].weight.data[3, 4], torch.tensor(9.0))
        with pytest.raises(DgcnError, match=rf"rank {world.size - 1} differs from rank 0 in 2\.weight$"):
            aggregator.check_replicas()


@on_ranks()
def test_packing_and_warm_up_are_exact_and_reported(world):
    reducer = make_reducer("terngrad", world, pack_bytes=800, bucket_bytes=0, warmup=1)
    assert_close(reducer.reduce(gradients(world.rank)), exact_sum(world))
    assert reducer.statistics()["compressed_fraction"] == 0
    assert reducer.statistics()["collectives"] == 2 * (world.size > 1)  # the large tensor, and the pack
    sums, expected = reducer.reduce(gradients(world.rank)), exact_sum(world)
    assert not torch.allclose(sums.pop("first.weight"), expected.pop("first.weight"))
    assert_close(sums, expected)
    assert reducer.statistics()["compressed_fraction"] == 400 / (2 * 616)
    assert reducer.statistics()["gradients"] == 2 * len(SHAPES)


@on_ranks(2)
def test_buckets_switch_between_steps_and_are_timed(world):
    model, reducer = small_model(), make_reducer("dense", world, slow_seconds=0)
    aggregator, log = Aggregator(model, reducer, time_every=2), logging.getLogger("dgcn.reducers")
    log.addHandler(handler := BufferingHandler(99))
    log.setLevel("INFO")
    for step, (cap, buckets) in enumerate([(2**20, 1), (0, 6), (2**20, 1)]):
        reducer.bucket_bytes = cap
        assert_close(take_step(aggregator, model, world.rank, step).gradients, expected_gradients(world, step))
        assert len(aggregator.statistics()["buckets"]) == buckets
    log.removeHandler(handler)
    log.setLevel("NOTSET")
    report = aggregator.statistics()
    assert report["buckets"] == [{"names": list(grads_of(model)), "bytes": 4 * 279}]
    assert (report["timing"]["step"], len(report["timing"]["bucket_seconds"]), report["slow_buckets"]) == (2, 6, 8)
    assert any("the bucket of 4.bias took" in record.getMessage() for record in handler.buffer)


@on_ranks(2, 3, 4)
def test_disjoint_subgroups_keep_to_themselves(world):
    halves = [list(range(start, world.size, 2)) for start in (0, 1)]
    expected = summed(gradients(rank) for rank in halves[world.rank % 2])
    with default_group(world):
        torch_groups = [dist.new_group(half) for half in halves]
        for group in (world.split(halves), torch_groups[world.rank % 2]):
            for spec in ("dense", "powersgd:rank=99", "topk-ring:k=512", "topk:k=9999"):
                with case(spec):
                    assert_close(make_reducer(spec, group).reduce(gradients(world.rank)), expected, 3e-5)
        with pytest.raises(UsageError, match="not a member"):
            make_reducer("dense", torch_groups[1 - world.rank % 2])
        sums = make_reducer("qsgd").reduce(gradients(world.rank))
        assert_close(sums, exact_sum(world), 0.06)
        assert_replicas_agree(world, sums)


def test_without_a_group_one_process_is_alone_but_a_launched_job_is_refused(monkeypatch):
    x = torch.ones(3)
    total = reduce_one("dense", None, x)
    assert torch.equal(total, x) and total.data_ptr() != x.data_ptr()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="2 ranks but no default process group"):
        make_reducer("dense")


@on_ranks(2, 3, 4)
def test_a_stalled_rank_is_an_error_and_nothing_is_retried(world):
    with default_group(world):
        reducer = make_reducer("topk", world)
        reducer.reduce(gradients(world.rank))  # with the patient group, since the ranks start at different times
        reducer.group = make_reducer("dense", timeout=0.3).group
        if world.rank:
            start = time.monotonic()
            with pytest.raises(CommunicationError):
                reducer.reduce(gradients(world.rank))
            assert time.monotonic() - start < 20  # the group's own deadline is a minute
            with pytest.raises(CommunicationError, match="out of step"):
                reducer.reduce(gradients(world.rank))


@dataclass
class FailsOnOneRank(Compressor):
    def exchange(self, x, context):
        if context.step == 1 and context.rank == 0:
            raise MemoryError("injected")
        return Result((yield Sum(x)))


@on_ranks()
def test_a_failure_on_one_rank_raises_on_all(world):
    with default_group(world):
        reducer = make_reducer(FailsOnOneRank(), world)
        reducer.reduce(gradients(world.rank))
        reducer.group = make_reducer("dense", timeout=0.3).group
        with pytest.raises(CommunicationError if world.rank else MemoryError):
            reducer.reduce(gradients(world.rank))
        with pytest.raises(CommunicationError, match="out of step"):
            reducer.state_dict()


@pytest.mark.parametrize(
    ("gradient", "reason"),
    [(torch.eye(2).to_sparse(), "sparse"), (torch.ones(2, dtype=torch.int32), "floating-point"), ([1.0], "a tensor")],
)
def test_unsupported_gradients_are_refused(gradient, reason):
    with pytest.raises(UsageError, match=reason):
        reduce_one("dense", None, gradient)


def test_foreign_states_are_refused():
    reducer = make_reducer("topk:k=1")
    reducer.reduce(gradients(0))
    state = reducer.state_dict()
    for broken in ({}, {**state, "reducer": state["reducer"][:-3]}):
        with pytest.raises(DataError, match="damaged"):
            reducer.load_state_dict(broken)
    with pytest.raises(DataError, match="memory of reducer topk"):
        make_reducer("powersgd").load_state_dict(state)
    with pytest.raises(DataError, match="saved by 1 ranks, but 2 states"):
        reducer.load_state_dict([state, state])
    with pytest.raises(UsageError, match=r"'first.bias' has shape \[3\], but its residual has \[16\]"):
        reducer.reduce({"first.bias": torch.ones(3)})


def test_the_choice_of_state_on_a_device_treats_missing_entries_as_zeros():
    new, old = {"both": torch.ones(2), "new": torch.ones(2)}, {"both": torch.full((2,), 2.0), "old": torch.ones(2)}
    for take_new, expected in ((True, [1, 1, 0]), (False, [2, 0, 1])):
        chosen = select_state(torch.tensor(take_new), new, old)
        assert [chosen[key].unique().item() for key in ("both", "new", "old")] == expected
