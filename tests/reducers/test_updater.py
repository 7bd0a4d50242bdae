"""The trainer's optimiser step."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dgcn import reducers
from dgcn.comm import LocalCommunicator
from dgcn.comm.timing import PhaseTimer
from dgcn.config.updates import UpdateOptions
from dgcn.errors import DgcnError, UsageError
from dgcn.reducers import Compressor, Result, Sum
from dgcn.train.updates import Updater
from tests.reducers.support import assert_close, assert_same_bits, case, loss_share, on_ranks, small_model, whole_loss
from tests.support.commands import read_metrics
from tests.support.graphs import Case
from tests.support.runs import attempt, checkpoint_files, save_store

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
        (SGD, "randk"),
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


@on_ranks(1, 3)
def test_a_resumed_updater_is_bitwise_identical(world):
    cases = [
        {**ADAM, "reducer": "powersgd:rank=1", "double_buffer": True, "dense_warmup": 1},
        {**SGD, "reducer": "qsgd-maxnorm", "bucket_mib": 0},
        {**SGD, "reducer": "sketch:k=2,p2=2", "aggregate_every": 2, "flush_every": 4, "double_buffer": True},
    ]
    for options in cases:
        unbroken, first, resumed = (start(world, **options) for _ in range(3))
        train(*unbroken, world.rank, range(7))
        train(*first, world.rank, range(3))
        resumed[1].load_state_dict(first[1].state_dict())
        resumed[0].load_state(first[0].optimizer_state(), first[0].rank_state())
        train(*resumed, world.rank, range(3, 7))
        for updater, _ in (unbroken, resumed):
            updater.drain()
        with case(options):
            assert_same_bits(resumed[1].state_dict(), unbroken[1].state_dict())
            assert not torch.equal(resumed[1][0].weight, first[1][0].weight)


def resume(world, earlier, **options):
    later = start(world, **options)
    later[1].load_state_dict(earlier[1].state_dict())
    later[0].load_state(earlier[0].optimizer_state(), earlier[0].rank_state())
    return later


def gradient_of(model, world, step):
    return torch.autograd.grad(whole_loss(model, world, step), list(model.parameters()))


@torch.no_grad()
def descend(model, gradient, lr):
    for parameter, part in zip(model.parameters(), gradient, strict=True):
        parameter -= lr * part


@on_ranks(1, 3)
def test_a_pending_update_is_applied_at_its_scheduled_rate_with_or_without_double_buffering(world):
    first = start(world, optimizer="sgd", lr=0.4, double_buffer=True)
    first[0].set_rate(0.1)  # as a schedule does
    train(*first, world.rank, [0])
    for buffered, lr, steps in ((False, 0.4, [1]), (False, 0.2, []), (True, 0.4, [])):
        updater, model = resume(world, first, optimizer="sgd", lr=lr, double_buffer=buffered)
        train(updater, model, world.rank, steps)
        updater.drain()
        alone = small_model()
        for step in (0, *steps):
            descend(alone, gradient_of(alone, world, step), lr / 4)
        with case(buffered, lr):
            assert_close(model.state_dict(), alone.state_dict())


@on_ranks(1, 2)
def test_deferred_gradients_are_applied_when_the_run_ends(world):
    alone = small_model()
    gradients = [gradient_of(alone, world, step) for step in range(2)]
    decayed = [[part + 0.05 * w for part, w in zip(each, alone.parameters(), strict=True)] for each in gradients]
    descend(alone, [1.9 * first + second for first, second in zip(*decayed, strict=True)], 0.1)
    for buffered in (False, True):
        first = start(world, **SGD, reducer="true-topk:k=9999", aggregate_every=5, double_buffer=buffered)
        train(*first, world.rank, range(2))
        for updater, model in (resume(world, first, **SGD, reducer="true-topk:k=9999"), first):
            assert updater.drain() and not updater.drain()
            assert_close(model.state_dict(), alone.state_dict())


@on_ranks(2)
def test_no_gradient_is_lost_when_a_run_resumes_with_other_flags(world):
    """With constant gradients of 1 and a rate of 1, the distance moved and the memory add up to the steps taken."""
    before = {"optimizer": "sgd", "lr": 1, "reducer": "pkk:k=5", "aggregate_every": 2, "double_buffer": True}
    changes = [{"aggregate_every": 1}, {"aggregate_every": 7}, {"flush_every": 4}, {"double_buffer": False}]
    changes += [{"pack_kib": 0.3}, {"bucket_mib": 0}, {"dense_warmup": 9}]
    for change in changes:
        updater, model = start(world, **before)
        for step in range(6):
            if step == 3:
                updater, model = resume(world, (updater, model), **before | change)
            updater.step(sum(parameter.sum() for parameter in model.parameters()) / world.size)
        updater.drain()
        state, initial = updater.rank_state(), small_model().state_dict()
        for name, weights in model.state_dict().items():
            unsent = world.size * state.get(f"memory/residual/{name}", 0)
            with case(change, name):
                assert_close(initial[name] - weights + unsent, torch.full_like(weights, 6))


@on_ranks(2)
def test_a_resumed_run_takes_the_new_rate_momentum_and_decay(world):
    lossless = ["dense", "qsgd:bits=23", "topk:k=999", "powersgd:rank=99", "pkk:k=999,accumulate_error=off", "sketch"]
    for kind, before, after in (
        (torch.optim.SGD, SGD, {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.2}),
        (torch.optim.Adam, ADAM, {"lr": 0.002, "weight_decay": 0.2}),
    ):
        alone = small_model()
        optimizer = kind(alone.parameters(), **{key: before[key] for key in after})
        for step in range(4):
            optimizer.param_groups[0].update(after if step >= 2 else {})
            optimizer.zero_grad()
            whole_loss(alone, world, step).backward()
            optimizer.step()
        for spec in lossless:
            first = start(world, reducer=spec, **before)
            train(*first, world.rank, range(2))
            updater, model = resume(world, first, reducer=spec, **before | after)
            train(updater, model, world.rank, range(2, 4))
            with case(kind, spec):
                assert_close(model.state_dict(), alone.state_dict(), 1e-4)


@dataclass
class Selfish(Compressor):
    """Gives each rank its own gradient."""

    def exchange(self, x, context):
        yield Sum(x)
        return Result(x)


@pytest.mark.parametrize(
    ("flags", "epochs_done"),
    [("--epochs 2", 2), ("--epochs 2 --checkpoint-every 0 --check-replicas-every 0", 2), ("--epochs 99", 31)],
)
def test_diverged_replicas_stop_the_run_and_are_never_saved(ranks, tmp_path, small_graph, flags, epochs_done):
    ending = attempt(ranks, 2, tmp_path, "--graph", small_graph, "--reducer", f"{__name__}.Selfish", *flags.split())
    assert "the replicas have diverged: rank 1 differs" in ending.error
    assert len(read_metrics(tmp_path)) == epochs_done
    assert not checkpoint_files(tmp_path) and not (tmp_path / "model.safetensors").exists()


@pytest.fixture(scope="module")
def small_graph(tmp_path_factory):
    graph = Case(vertices=40, edges=150, features=5, classes=3).build().as_pyg()
    return save_store(graph, tmp_path_factory.mktemp("graph") / "graph")


@on_ranks(3)
def test_the_replica_check_allows_for_rounding_and_no_more(world):
    for change, alike in ((1e-7, True), (1e-3, False), (float("nan"), False)):
        updater, model = start(world)
        if world.rank == 2:
            model[2].weight.data[0, 0] += change
        with nullcontext() if alike else pytest.raises(DgcnError, match=r"rank 2 differs from rank 0 in 2\.weight$"):
            updater.rank_state()


def test_one_dense_rank_is_timed_when_asked():
    updater, model = start(LocalCommunicator(), time_reduction_every=2)
    train(updater, model, 0, range(3))
    assert updater.statistics()["timing"]["step"] == 2


@on_ranks(1, 2)
def test_a_dense_step_is_one_collective_or_none(world):
    updater, model = start(world)
    before = world.traffic.collectives
    train(updater, model, world.rank, range(3))
    assert world.traffic.collectives - before == 3 * (world.size - 1)
    assert updater.statistics()["bytes_sent"] == world.traffic.sent["gradients"] == 3 * (world.size - 1) * 4 * 280


@pytest.mark.parametrize("options", [ADAM, SGD, {**SGD, "momentum": 0, "weight_decay": 0}])
def test_a_rate_in_a_tensor_gives_the_bits_of_torchs_optimisers(options):
    (updater, model), alone = start(LocalCommunicator(), **options), small_model()
    settings = {key: value for key, value in options.items() if key != "optimizer"}
    kind = partial(torch.optim.Adam, fused=True) if options is ADAM else torch.optim.SGD
    optimizer = kind(alone.parameters(), **settings)
    for step in range(5):
        rate = optimizer.param_groups[0]["lr"] = 0.1 / (3 + step)
        updater.set_rate(rate)
        train(updater, model, 0, [step])
        optimizer.zero_grad()
        loss_share(alone, 0, step).backward()
        optimizer.step()
    assert_same_bits(model.state_dict(), alone.state_dict())


class HostArguments(TorchDispatchMode):
    """Lists each operation with all that the host gives it, which is what a CUDA graph would freeze."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the host read a value"
        assert function is not torch.ops.aten.lift_fresh.default, "the host made a tensor of its own values"
        if function.namespace != "profiler":
            self.calls.append((function, tree_map_only(torch.Tensor, torch.Tensor.size, (args, kwargs))))
        return function(*args, **kwargs or {})


class NoLists(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is not torch.Tensor.tolist, "the host read a tensor"
        return function(*args, **kwargs or {})


@on_ranks(1, 2)
def test_the_device_part_of_a_step_reads_no_value_and_repeats_itself(world):
    for options in (ADAM, SGD, {**ADAM, "bucket_mib": 0}):
        (updater, model), traces = start(world, **options), []
        train(updater, model, world.rank, [0])
        for step in (1, 2):
            updater.set_rate(0.1 / step)
            loss = loss_share(model, world.rank, step)
            with HostArguments() as trace, NoLists():
                updater.device_step(loss)
            traces.append(trace.calls)
        assert traces[0] and traces[0] == traces[1]


@on_ranks(2)
def test_a_dense_step_crosses_five_of_the_reducers_files(world):
    (updater, model), files = start(world, **ADAM), set()
    train(updater, model, world.rank, [0])
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        train(updater, model, world.rank, [1])
    finally:
        sys.setprofile(None)
    crossed = {file.stem for file in files if file.parent == Path(reducers.__file__).parent}
    assert crossed == {"aggregator", "compressor", "header", "step", "wire"}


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
        ({"lr": float("nan")}, "--lr takes a finite number"),
        ({"buckets_in_flight": 0}, "--buckets-in-flight takes a whole number of at least 1"),
        ({"flush_every": 2}, "--flush-every needs a momentum-corrected reducer"),
        ({"reducer": "signum", "aggregate_every": 2}, "would lose gradients"),
        ({"reducer": "sketch", "aggregate_every": 2, "flush_every": 3}, "must be a multiple"),
        ({"reducer": "topk-flat:k=9", "bucket_mib": 0}, "--bucket-mib cannot split"),
        ({"reducer": "sketch:aggregate=off"}, "never change"),
        ({"reducer": "sketch:momentum=0.9"}, "--optimizer sgd --momentum 0.9"),
    ],
)
def test_combinations_that_cannot_work_are_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        start(LocalCommunicator(), **options)
