"""Test bodies that run on real ranks. Inputs are seeded by rank, so every rank can work out the expected result."""

import importlib
import sys
import tempfile
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from dgcn.comm import gather_json
from dgcn.reducers import make_reducer
from dgcn.reducers.presets import PRESETS

NAMES = [preset.name for preset in PRESETS]
SPECS = {preset.name: f"{preset.name}:" + "".join(f"{key}=1," for key in preset.floors) for preset in PRESETS}
"""Without the floors, under which these tests' tensors would be summed exactly. More options may follow."""
CORRECTED = ["sketch", "true-topk", "local-topk", "pkk", "randk", "signum"]
ERROR_FEEDBACK = [SPECS[preset.name] for preset in PRESETS if preset.kind(**preset.fixed).error_feedback]
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
SHAPES = {"first.weight": (16, 25), "first.bias": (16,), "second.weight": (5, 8, 5)}


def on_ranks(*sizes, mpi=False):
    """Turn `body(world)` into a test on each of these numbers of gloo ranks, by default 1 to 4, and on 3 of MPI."""
    worlds = [pytest.param("gloo", size, id=str(size)) for size in sizes or (1, 2, 3, 4)]
    worlds += [pytest.param("mpi", 3, id="mpi", marks=pytest.mark.cluster)] * mpi

    def decorate(body):
        @pytest.mark.parametrize(("transport", "size"), worlds)
        def test(ranks, transport, size):
            ranks.over(transport).run(size, _run_body, body.__module__, body.__name__)

        test.body = body
        return test

    return decorate


def _run_body(world, module, name):
    getattr(importlib.import_module(module), name).body(world)


@contextmanager
def case(*label):
    """Names the pass of a loop in which an assertion failed."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"in case {label}") from error


def gaussian(shape, *key):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((7, *key)) % 2**32))


def gradients(rank, step=0, shapes=SHAPES, scale=1.0):
    return {name: gaussian(shape, rank, step, at) * scale for at, (name, shape) in enumerate(shapes.items())}


def summed(mappings):
    mappings = list(mappings)
    return {name: sum(mapping[name].double() for mapping in mappings).float() for name in mappings[0]}


def exact_sum(world, step=0, shapes=SHAPES, scale=1.0):
    return summed(gradients(rank, step, shapes, scale) for rank in range(world.size))


def reduce_one(spec, world, x, **settings):
    return make_reducer(spec, world, **settings).reduce({"x": x})["x"]


def memory(reducer, kind="residual"):
    prefix = f"memory/{kind}/"
    return {key.removeprefix(prefix): value for key, value in reducer.state_dict().items() if key.startswith(prefix)}


def total_over_ranks(world, tensor):
    total = tensor.double().contiguous().clone()
    world.all_reduce(total, kind="control").wait()
    return total.float()


def bits_of(tensors):
    return {
        name: tensor.detach().reshape(-1).clone().view(torch.uint8).numpy().tobytes().hex()
        for name, tensor in tensors.items()
    }


def assert_replicas_agree(world, tensors):
    first, *others = gather_json(world, bits_of(tensors))
    assert all(other == first for other in others), "the ranks received different bits"


def assert_same_bits(actual, expected):
    ours, theirs = bits_of(actual), bits_of(expected)
    differing = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
    assert not differing, f"{differing} differ"


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def small_model(seed=0, widths=(6, 12, 12, 3)):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(a, b) for a, b in pairwise(widths)]
    return torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))


def loss_share(model, rank, step=0):
    return (model(gaussian((4, 6), rank, step)) - 0.5).square().sum() / 10


def whole_loss(model, world, step=0):
    return sum(loss_share(model, rank, step) for rank in range(world.size))


def grads_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@contextmanager
def default_group(world):
    """torch's own default process group, over the same ranks and on loopback."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        store = dist.FileStore(f"{gather_json(world, folder)[0]}/store", world.size)
        dist.init_process_group(
            "gloo", store=store, rank=world.rank, world_size=world.size, timeout=timedelta(seconds=60)
        )
        try:
            yield
            world.barrier()
        finally:
            dist.destroy_process_group()
            del store
        world.barrier()


def top_k(x, k):
    """x with all but its k largest magnitudes zeroed."""
    kept = x.reshape(-1).abs().sort(descending=True, stable=True).indices[:k]
    return torch.zeros(x.numel()).index_copy(0, kept, x.reshape(-1)[kept]).view(x.shape)
