"""The Sketched-SGD family."""

import pytest
import torch

from dgcn.errors import UsageError
from dgcn.reducers import make_reducer, synchronise
from tests.reducers.support import (
    CORRECTED,
    SPECS,
    assert_close,
    case,
    exact_sum,
    gaussian,
    gradients,
    loss_share,
    memory,
    on_ranks,
    reduce_one,
    small_model,
    summed,
    top_k,
    whole_loss,
)


@on_ranks()
def test_each_preset_follows_its_definition(world):
    size, k = world.size, 3

    def local(v, count):
        return torch.stack([top_k(own, count) for own in v])

    transmitted = {
        "true-topk:": lambda v: top_k(v.sum(0), k),
        "local-topk:": lambda v: local(v, k),
        f"local-topk:p2={size},": lambda v: top_k(local(v, k).sum(0), size * k),
        "pkk:p2=3,": lambda v: top_k(local(v, 3 * k).sum(0), k),
        "sketch:p2=2,columns=4000,rows=7,": lambda v: top_k(v.sum(0), k),
        "sketch:p2=0,columns=4000,rows=7,blocks=4,": lambda v: top_k(v.sum(0), k),
    }
    for spec, choose in transmitted.items():
        reducer = make_reducer(f"{spec}k={k},momentum=0.9", world)
        u = v = torch.zeros(size, 6, 10)
        for step in range(3):
            inputs = torch.stack([gaussian((6, 10), rank, step) for rank in range(size)])
            u = 0.9 * u + inputs
            v = v + u
            total, sent = reducer.reduce({"x": inputs[world.rank]})["x"], choose(v) != 0
            if size * k > sent.sum() and "local-topk:p2" in spec:  # the rest are ties at zero, settled by index
                sent = top_k(sent + 1.0, size * k) != 0
            with case(spec, step):
                assert_close(total, (v * sent).sum(0))
                u, v = u * ~sent, v * ~sent
                assert_close(memory(reducer)["x"], v[world.rank])
                assert_close(memory(reducer, "momentum")["x"], u[world.rank])


@on_ranks()
def test_a_small_sketch_finds_a_negative_heavy_hitter(world):
    x = 0.01 * gaussian((20, 100), world.rank)
    x[7, 7] = -5
    for options in ("p2=0,rows=4", "p2=0,rows=5,p1=2", "p2=0,rows=4,blocks=7", "p2=4,half"):
        with case(options):
            total = reduce_one(f"sketch:k=1,columns=100,{options}", world, x, average=True)
            assert total.nonzero().tolist() == [[7, 7]]
            assert abs(total[7, 7] + 5) < 0.2


@on_ranks()
def test_masking_follows_the_transmitted_indices(world):
    x = torch.tensor([[1.0 if world.rank else 1.0 - world.size, 0]])  # the ranks cancel
    for spec in ("local-topk:k=1", "pkk:k=1", "true-topk:k=1", "randk:k=2"):
        with case(spec):
            reducer = make_reducer(f"{spec},momentum=0.5", world)
            assert not reducer.reduce({"x": x})["x"].any()
            assert not memory(reducer)["x"].any() and not memory(reducer, "momentum")["x"].any()
            forgetful = make_reducer(f"{spec},momentum=0.5,accumulate_error=off", world)
            forgetful.reduce({"x": x + 1})
            assert not memory(forgetful) and torch.equal(memory(forgetful, "momentum")["x"], x + 1)


@on_ranks()
def test_exempt_tensors_get_their_dense_sum(world):
    for name in CORRECTED:
        with case(name):
            reducer = make_reducer(SPECS[name].replace("min_numel=1,", "") + "min_numel=201", world)
            for step in range(2):
                sums, expected = reducer.reduce(gradients(world.rank, step)), exact_sum(world, step)
                assert not torch.allclose(sums.pop("first.weight"), expected.pop("first.weight"))
                assert_close(sums, expected)
            assert reducer.statistics()["compressed_fraction"] == 400 / 616


@on_ranks()
def test_deferred_steps_send_nothing_and_a_flush_sends_everything(world):
    for name in CORRECTED[:-1]:
        with case(name):
            reducer = make_reducer(f"{SPECS[name]}momentum=0.5", world)
            assert_close(reducer.reduce(gradients(world.rank, 0), aggregate=False), gradients(world.rank, 0), 0)
            assert reducer.bytes_sent == 0
            sums = reducer.reduce(gradients(world.rank, 1), flush=True)
            assert_close(sums, summed([exact_sum(world, 0, scale=1.5), exact_sum(world, 1)]))
            assert not memory(reducer) and not memory(reducer, "momentum")
    with pytest.raises(UsageError, match="cannot go with aggregate=false"):
        reducer.reduce(gradients(world.rank), flush=True, aggregate=False)
    with pytest.raises(UsageError, match="only momentum-corrected"):
        make_reducer("topk", world).reduce(gradients(world.rank), flush=True)


@on_ranks()
def test_signum_is_a_majority_vote_with_random_ties(world):
    reducer = make_reducer("signum:momentum=0.9", world, average=True)
    inputs = torch.stack(
        [torch.stack([gaussian((30, 67), rank, step) for rank in range(world.size)]) for step in (0, 1)]
    )
    inputs[:, :, :10] = 0
    reducer.reduce({"x": inputs[0, world.rank]})
    total = reducer.reduce({"x": inputs[1, world.rank]})["x"]
    votes = (0.9 * inputs[0] + inputs[1]).sign().sum(0)
    assert (total.abs() == 1).all()
    assert torch.equal(total[votes != 0], votes[votes != 0].sign())
    assert abs(total[votes == 0].mean()) < 4 / (votes == 0).sum().sqrt()


@on_ranks()
def test_each_groups_momentum_and_decay_apply_exactly_once(world):
    def sgd(model):
        first, rest = list(model[0].parameters()), list(model[1:].parameters())
        return torch.optim.SGD(
            [{"params": first, "momentum": 0.5, "weight_decay": 0.3}, {"params": rest}], 0.1, 0.9, weight_decay=0.05
        )

    for spec, average in (("sketch:min_numel=9999", False), ("randk:min_numel=9999", True), ("topk:k=9999", False)):
        ours, theirs = small_model(), small_model()
        optimizer, reference = sgd(ours), sgd(theirs)
        synchronise(ours, world, spec, optimizer=optimizer, average=average)
        for step in range(3):
            loss_share(ours, world.rank, step).backward()
            (whole_loss(theirs, world, step) / (world.size if average else 1)).backward()
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
        with case(spec):
            assert_close(ours.state_dict(), theirs.state_dict())


def test_nesterov_and_two_momenta_are_refused():
    model = small_model()
    with pytest.raises(UsageError, match="nesterov"):
        synchronise(model, None, "sketch", optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True))
    with pytest.raises(UsageError, match="give the momentum to the optimiser"):
        synchronise(model, None, "sketch:momentum=0.9", optimizer=torch.optim.SGD(model.parameters(), 0.1, 0.9))


@on_ranks(2)
def test_what_would_apply_decay_or_momentum_twice_is_refused(world):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    synchronise(model, world, "pkk", optimizer=optimizer)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        loss_share(model, world.rank).backward()
    with pytest.raises(UsageError, match="accumulating passes would repeat"):
        loss_share(model, world.rank).backward()
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)  # which sets the momentum too
    with pytest.raises(UsageError, match="momentum was set after reducer pkk took it over"):
        optimizer.step()
