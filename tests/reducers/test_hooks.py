"""Reducers under an ordinary training loop: `synchronise` and the DDP hook."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from dgcn.errors import UsageError
from dgcn.reducers import make_reducer, register_ddp_hook, synchronise
from tests.reducers.support import (
    NAMES,
    SPECS,
    assert_close,
    assert_replicas_agree,
    assert_same_bits,
    case,
    default_group,
    gaussian,
    grads_of,
    loss_share,
    on_ranks,
    small_model,
    whole_loss,
)


@on_ranks(mpi=True)
def test_a_synchronised_loop_trains_like_one_process(world):
    for settings in ({}, {"bucket_bytes": 0}, {"reducer": "topk:k=9999", "bucket_bytes": 0}):
        ours, theirs = small_model(seed=world.rank), small_model()
        for model in (ours, theirs):
            model.idle = torch.nn.Parameter(torch.ones(2))
        synchronise(ours, world, "terngrad")
        synchronise(ours, world, **settings)  # which replaces the first
        optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1) for model in (ours, theirs)]
        for step in range(6):
            loss_share(ours, world.rank, step).backward()
            whole_loss(theirs, world, step).backward()
            for optimizer in optimizers if step % 2 else ():  # two passes accumulate into each update
                optimizer.step()
                optimizer.zero_grad(set_to_none=step == 1)
        with case(settings):
            assert_close(ours.state_dict(), theirs.state_dict())
            assert ours.idle.grad is None
            assert_replicas_agree(world, ours.state_dict())


@on_ranks(2, 3)
def test_a_parameter_that_one_rank_uses_gets_its_gradient_on_all(world):
    model = torch.nn.ParameterDict({name: torch.ones(2) for name in "abc"})
    synchronise(model, world)
    (model["a"] + (0 if world.rank else 3 * model["b"] + 0 * model["c"])).sum().backward()
    assert [parameter.grad.tolist() for parameter in model.values()] == [[world.size] * 2, [3, 3], [0, 0]]


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise MemoryError("injected")


@on_ranks(2)
def test_unusual_backward_passes(world):
    model, alone = small_model(), small_model()
    synchroniser = synchronise(model, world)
    whole_loss(alone, world).backward()
    x = gaussian((4, 6), world.rank, 0).requires_grad_()

    with pytest.raises(MemoryError):
        model[2:](Fails.apply(model[:2](x))).sum().backward()
    for reentrant in (False, True):
        for inner, outer in ((model[:2], model[2:]), (model, torch.nn.Identity())):
            model.zero_grad()
            ((outer(checkpoint(inner, x, use_reentrant=reentrant)) - 0.5).square().sum() / 10).backward()
            assert_close(grads_of(model), grads_of(alone))

    sent = synchroniser.reducer.bytes_sent
    local = torch.autograd.grad(loss_share(model, world.rank), model[0].weight)
    assert_close(local, torch.autograd.grad(loss_share(alone, world.rank), alone[0].weight))
    assert_close(grads_of(model), grads_of(alone))
    loss_share(copy.deepcopy(model), world.rank).backward()
    synchroniser.close()
    loss_share(model, world.rank).backward()
    assert synchroniser.reducer.bytes_sent == sent


@on_ranks(1, 2)
def test_a_double_buffered_loop_sees_each_sum_one_pass_later(world):
    model, alone = small_model(), small_model()
    synchroniser = synchronise(model, world, double_buffer=True)
    loss_share(model, world.rank, 0).backward()
    assert all(gradient is None for gradient in grads_of(model).values())
    loss_share(model, world.rank, 1).backward()
    whole_loss(alone, world, 0).backward()
    assert_close(grads_of(model), grads_of(alone))
    assert synchroniser.apply(synchroniser.drain())
    whole_loss(alone, world, 1).backward()
    assert_close(grads_of(model), grads_of(alone))


def test_parameters_that_would_go_unreduced_are_refused():
    with pytest.raises(UsageError, match="weight, bias have no shape yet"):
        synchronise(torch.nn.LazyLinear(2))
    model = small_model()
    model[0].bias.requires_grad_(False)
    synchronise(model, None, "topk")
    model.requires_grad_()
    with pytest.raises(UsageError, match=r"0\.bias became trainable"):
        loss_share(model, 0).backward()


@on_ranks()
def test_the_ddp_hook_gives_what_the_reducer_gives(world):
    with default_group(world):
        for name in NAMES if world.size == 2 else NAMES[world.size :: 4]:
            model, plain = DistributedDataParallel(small_model(), bucket_cap_mb=2e-4), small_model()
            hooked, reducer = register_ddp_hook(model, SPECS[name]), make_reducer(SPECS[name], world, average=True)
            for step in range(3):  # DDP regroups its buckets after the first
                for each in (model, plain):
                    each.zero_grad()
                    loss_share(each, world.rank, step).backward()
                with case(name, step):
                    tolerance = 1e-2 if name.endswith("16") else 1e-5  # the order of summation depends on the bucket
                    assert_close(grads_of(model.module), reducer.reduce(grads_of(plain)), tolerance)
            assert hooked.statistics()["steps"] == 3
            assert hooked.statistics()["most_in_flight"] > 1 or hooked.compressor.flat


@on_ranks(2)
def test_the_ddp_hook_matches_stock_ddp_on_a_channels_last_model(world):
    def train(hooked):
        torch.manual_seed(0)
        network = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model = DistributedDataParallel(network, gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.5)
        if hooked:
            register_ddp_hook(model, "sketch:min_numel=999", optimizer=optimizer)
        for step in range(3):
            with model.no_sync():
                model(gaussian((2, 3, 3, 3), world.rank, step)).mean().backward()
            model(gaussian((2, 3, 3, 3), world.rank, step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return network.state_dict()

    with default_group(world), torch.random.fork_rng():
        ours = train(hooked=True)
        assert_close(ours, train(hooked=False))
        assert_same_bits(ours, train(hooked=True))
        with pytest.raises(UsageError, match="drift apart"):
            register_ddp_hook(DistributedDataParallel(small_model()), "sketch:aggregate=off")
        with pytest.raises(UsageError, match="wrap the model"):
            register_ddp_hook(small_model())


@on_ranks(2)
def test_the_ddp_hook_copes_with_buckets_that_ddp_skips(world):
    class Partly(torch.nn.ModuleDict):
        def forward(self, x):
            return self["used"](x)

    alone = small_model()
    (whole_loss(alone, world) / world.size).backward()
    skipping = {"bucket_cap_mb": 1e-4, "find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    with default_group(world):
        for order in (("spare", "used"), ("used", "spare")):
            for spec in ("dense", "topk-flat:k=9999"):
                model = DistributedDataParallel(Partly({name: small_model() for name in order}), **skipping)
                register_ddp_hook(model, spec)
                for _ in range(2):
                    model.zero_grad()
                    loss_share(model, world.rank).backward()
                    with case(order, spec):
                        assert_close(grads_of(model.module["used"]), grads_of(alone))


@on_ranks(1)
def test_a_borrowed_group_uses_the_device_of_the_parameters_and_not_the_current_one(world):
    """The group is made to look like one for CPUs and GPUs, and GPU 0 is current, as without `set_device`."""
    with default_group(world):
        model = DistributedDataParallel(small_model())
        with (
            mock.patch("torch.distributed.get_backend_config", return_value="cpu:gloo,cuda:nccl"),
            mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 0),
        ):
            assert str(make_reducer("dense").group.device) == "cuda:0"
            assert str(synchronise(small_model()).reducer.group.device) == "cpu"
            with mock.patch.object(torch.nn.Parameter, "device", torch.device("cuda", 3)):
                group = register_ddp_hook(model).group
            assert (str(group.device), group.transport) == ("cuda:3", "nccl")
