"""Single lines and random chains of operations give the same on sharded tensors as on plain ones."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric import utils

from tests.reducers.support import case
from tests.sharded.support import assemblies, assert_equal, both, make_data, output_and_gradients

INDEX = torch.tensor([2, 0, 1, 2, -1])
TABLE = torch.arange(12.0).view(3, 4).cos()


def written(target, write):
    write(target)
    return target


def assigned(target, key, value):
    target[key] = value
    return target


DISTRIBUTED = [
    # Views and shapes
    lambda d: d.x.t()[1:4].t().reshape(-1, 3, 1).squeeze(),
    lambda d: d.x.view(-1, 2, 3).permute(1, 0, 2).reshape(-1, 3) @ TABLE,
    lambda d: d.x.flatten().view(len(d.x), -1)[1::2],
    lambda d: d.x[-1] * d.x[1:][0, 1],
    lambda d: torch.cat([part.sum(0) for part in (*d.x.split(2), *d.x.chunk(2, 1))]),
    lambda d: torch.stack(d.x.unbind(1), 0).repeat(2, 2),
    lambda d: torch.cat([d.x, torch.ones(3, 6), d.x[d.train_mask]])[2:],
    lambda d: F.pad(d.x, (1, 2)).flip(1).roll(1, 1).cumsum(1).sort(1).values,
    lambda d: written(d.x.clone(), lambda x: x.unsqueeze_(0).transpose_(0, 2).squeeze_(2)),
    # Reductions
    lambda d: d.x.mean(0) + d.x.std(0) + d.x.var(0, correction=0) + d.x.norm(dim=0) + d.x.logsumexp(0),
    lambda d: d.x.sum() + d.x.mean() + d.x.max() - d.x.min() + d.x.norm(1) + d.x.std() + d.x.abs().amax(),
    lambda d: d.x.max(0).values * d.x.round().argmax(0) + d.x.round().min(0).indices + d.x.argmin(),
    lambda d: d.x.var(1) * d.x.max(1).values + d.x.argmax(1) + d.x.median(1).values + d.x.topk(2).values.prod(1),
    lambda d: d.x.topk(2, 0).values * d.x.topk(2, 0, largest=False).indices,
    lambda d: d.x.softmax(0) + d.x.log_softmax(0) + d.x.softmax(1) + F.normalize(d.x, dim=0),
    lambda d: d.x * (d.train_mask.any() + 2 * d.train_mask.all() + d.y.count_nonzero() + d.y.bincount()[d.y, None]),
    lambda d: d.x * (torch.equal(d.y, d.y + 0) + 2 * torch.equal(d.y, d.y + 1) + 4 * torch.allclose(d.x, d.x * 2)),
    lambda d: F.batch_norm(d.x, None, None, TABLE[:2, :3].flatten(), training=True) + F.layer_norm(d.x, [6]),
    lambda d: pyg.global_mean_pool(d.x, None) + pyg.global_max_pool(d.x, d.y).sum(0) + pyg.global_add_pool(d.x, d.y),
    # Products
    lambda d: d.x.t() @ d.x.sin() + (d.x[:, 0] @ d.x) + d.x[:, 0].dot(d.x[:, 1]),
    lambda d: torch.einsum("nf,ng->fg", d.x, d.pos) @ TABLE,
    lambda d: torch.bmm(d.x.view(-1, 2, 3), d.x.view(-1, 3, 2)),
    # Taking
    lambda d: d.x[INDEX] * d.x[INDEX.flip(0)] * d.y[INDEX, None],
    lambda d: d.x[d.edge_index].sum(0) * d.edge_attr[:, :1],
    lambda d: d.x[d.edge_index[0] - len(d.x)][d.edge_type == 1],
    lambda d: d.x[torch.arange(len(d.x)), d.y] + d.x.gather(1, d.y[:, None])[:, 0],
    lambda d: d.x[d.x > 0].sum() + d.x.masked_select(d.train_mask[:, None]).square().sum(),
    lambda d: d.x[d.train_mask.nonzero().view(-1)] + d.x[torch.where(d.train_mask)[0]][:, [0, 0, 1, 5, 4, 3]],
    lambda d: d.x[:, torch.tensor([True, False] * 3)] + F.embedding(d.y, d.x[:3, :3]),
    lambda d: TABLE[d.y] * F.one_hot(d.y, 4) * d.x[:, :1] * torch.isin(d.y, INDEX[:2])[:, None],
    lambda d: d.x.gather(0, torch.stack([d.y] * 3 + [2 - d.y] * 3, 1)),
    lambda d: d.x[d.y < 0].sum() + d.x[INDEX[:0]].sum() + d.x[:0].sum() + d.x[d.y >= 0],
    # Putting
    *(
        lambda d, how=how: utils.scatter(d.x[d.edge_index[0]].round(), d.edge_index[1], 0, len(d.x), how)
        for how in ("sum", "mean", "min", "max")
    ),
    lambda d: utils.scatter(d.edge_attr + 0.5, d.edge_index[1], 0, len(d.x), "mul"),
    lambda d: d.x[:, :2].scatter_reduce(0, d.edge_index.t(), d.edge_attr, "mean"),
    lambda d: utils.softmax(d.edge_attr, d.edge_index[1]) * utils.degree(d.edge_index[0])[d.edge_index[0], None],
    lambda d: torch.zeros(len(d.x), 2).index_add_(0, d.edge_index[1], d.edge_attr, alpha=2),
    lambda d: d.x.index_add(0, INDEX[:4], d.x[INDEX[1:]]).index_fill(0, INDEX[:1], 7).index_fill(1, INDEX[:1], 3),
    lambda d: d.x.index_copy(0, INDEX[:3], d.x[:3].sin()).index_put([INDEX], d.x[0], accumulate=True),
    lambda d: assigned(d.x.clone(), d.train_mask, d.x[d.train_mask].sin()),
    lambda d: assigned(assigned(d.x.clone(), d.x < 0, 0.5), INDEX[:2], d.x[1]),
    lambda d: assigned(assigned(d.x.clone(), slice(1, 3), d.x[:2]), (0, 1), 9),
    lambda d: assigned(assigned(d.x.clone(), (slice(None), 1), d.x[:, 0]), (slice(None), [0, 2]), d.pos[:, :2]),
    lambda d: assigned(d.x.clone(), (d.train_mask, 2), 4),
    lambda d: assigned(torch.zeros(d.x.shape), d.train_mask, d.x[d.train_mask]),
    lambda d: assigned(torch.zeros(len(d.x), dtype=torch.bool), d.edge_index[0], True)[:, None] * d.x,
    lambda d: written(d.x.clone(), lambda x: (x[1].mul_(2), x[::2].t()[0].add_(1), x.view(-1)[3:8].neg_())),
    lambda d: written(torch.ones(d.x.shape), lambda x: x.mul_(d.x).add_(d.x)),
    lambda d: utils.add_self_loops(*utils.remove_self_loops(d.edge_index, d.edge_attr), "mean", len(d.x))[1],
    lambda d: utils.subgraph(d.train_mask | d.val_mask, d.edge_index, d.edge_attr)[1],
    lambda d: utils.to_undirected(d.edge_index, d.edge_attr)[1],
    lambda d: utils.to_dense_adj(d.edge_index)[0][:3, :3] @ d.x[:3],
    # Losses
    lambda d: F.cross_entropy(d.x, d.y) * F.cross_entropy(d.x, d.y.where(d.y > 0, -100)),
    lambda d: F.cross_entropy(d.x, d.y, TABLE.flatten()[:6].abs(), ignore_index=0, label_smoothing=0.1),
    lambda d: F.nll_loss(d.x, d.y, reduction="none") * F.nll_loss(d.x[INDEX], d.y[INDEX], reduction="sum"),
    lambda d: F.mse_loss(d.x, d.x.sin()) + F.l1_loss(d.x, d.x.cos()) + F.smooth_l1_loss(d.x[:, :3], d.pos),
    lambda d: F.binary_cross_entropy_with_logits(d.x, torch.ones(d.x.shape), pos_weight=torch.arange(6.0)),
    lambda d: F.binary_cross_entropy(d.x[:, 0].sigmoid(), d.train_mask.float(), d.pos[:, 0].abs(), reduction="sum"),
    lambda d: F.kl_div(d.x.log_softmax(1), d.x.sin().softmax(1), reduction="batchmean") + F.logsigmoid(d.x),
    lambda d: F.gelu(F.elu(F.prelu(d.x, TABLE[0, :1]))) + F.silu(F.softplus(F.leaky_relu(d.x))).double().float(),
    lambda d: F.cosine_similarity(d.x, d.x.mean(0, keepdim=True)).where(d.train_mask, 0).clamp(-0.5, 0.5),
]
ASSEMBLED = [
    lambda d: d.x @ d.x.t(),
    lambda d: d.x.cumsum(0) + d.x.sort(0).values + d.x.flip(0) + d.x.median(0).values,
    lambda d: d.x.diagonal() * d.y.unique().sum() + d.x.unfold(0, 2, 1).sum(),
    lambda d: written(d.x.clone(), lambda x: (x.diagonal().zero_(), x.cumsum_(0), x.fill_diagonal_(2))),
    lambda d: torch.stack([row * 2 for row in d.x]),
    lambda d: torch.sparse.mm(utils.to_torch_csr_tensor(d.edge_index, size=len(d.x)), d.x),
    lambda d: d.x * torch.add(d.pos, 1, out=d.pos.clone()).sum(),
]


def compare_lines(world, vertices):
    data, graph = both(world, data=make_data(vertices, 4 * vertices))
    for line in DISTRIBUTED + ASSEMBLED:
        with case(f"line {line.__code__.co_firstlineno}"):
            expected = output_and_gradients(torch.nn.Identity(), lambda _, d, line=line: line(d), data)
            with assemblies() as warned:
                actual = output_and_gradients(torch.nn.Identity(), lambda _, d, line=line: line(d), graph)
            assert_equal(actual, expected, graph)
            assert vertices < 9 or bool(warned) == (line in ASSEMBLED), warned
            with torch.inference_mode(), assemblies():
                assert_equal(line(graph), expected[0].detach(), graph, "in inference mode")


@pytest.mark.parametrize(("size", "vertices"), [(1, 41), (2, 41), (4, 3)])
def test_lines_equal_torch_in_value_and_gradient(ranks, size, vertices):
    ranks.run(size, compare_lines, vertices)


def random_step(rng, x, earlier):
    """An operation that suits any matrix, as a function, so that it can be applied to both kinds."""
    rows, columns = x.shape
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    dim = rng.randrange(2)
    length = x.shape[dim]
    index = torch.randint(length, (rng.randint(1, length + 3),), generator=generator)
    mask = torch.rand(length, generator=generator) < 0.7
    mask[index[0]] = True
    start, other = rng.randrange(length), rng.choice([at for at, one in enumerate(earlier) if one.shape == x.shape])
    weight, noise = (
        torch.randn(columns, rng.randint(1, 5), generator=generator),
        torch.randn(x.shape, generator=generator),
    )
    key = (slice(None),) * dim

    def spread(x):
        """An index that is sharded as `x` is."""
        return (x.detach().sum(1 - dim) * 0).long() + torch.arange(length).flip(0) // 2

    return rng.choice(
        [
            lambda x, _: x.t(),
            lambda x, _: x.reshape(columns, rows),
            lambda x, _: x[(*key, slice(start, None, 2))],
            lambda x, _: x.index_select(dim, index),
            lambda x, _: x[(*key, mask)],
            lambda x, _: x[(*key, (x.detach().sum(1 - dim) * 0 == 0) & mask)],
            lambda x, _: x.index_select(dim, spread(x)),
            lambda x, _: torch.zeros_like(x).index_add(dim, spread(x), x),
            lambda x, _: utils.scatter(x + noise, spread(x), dim, length, "max"),
            lambda x, all: torch.cat([x, all[other]], dim) if x.numel() < 600 else x,
            lambda x, all: x * all[other].tanh() + noise,
            lambda x, _: (x @ weight).tanh(),
            lambda x, _: (x.t() @ x).tanh() if columns < 50 else x,
            lambda x, _: x - x.mean(dim, keepdim=True),
            lambda x, _: x.softmax(dim) + x.select(dim, start).unsqueeze(dim),
            lambda x, _: x.cumsum(dim).sin(),
            lambda x, _: assigned(x.clone(), (*key, mask), noise[(*key, mask)]),
            lambda x, _: written(x.clone(), lambda y: y[(*key, slice(start, None))].t().mul_(2)),
            lambda x, _: x[None].expand(2, -1, -1).transpose(0, 1).reshape(2 * rows, columns) if rows < 99 else x,
        ]
    )


def compare_chains(world, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        if seed % 10 == 0:
            data, graph = both(world, data=make_data(rng.choice([3, 7, 24]), 9, seed))
        plain, sharded = ([copy.deepcopy(one.x).requires_grad_()] for one in (data, graph))
        with case(seed), assemblies():
            for _ in range(7):
                step = random_step(rng, plain[-1], plain)
                for chain in (plain, sharded):
                    chain.append(step(chain[-1], chain))
            for chain in (plain, sharded):
                sum(one.sin().sum() for one in chain[3::2]).backward()
            assert_equal([sharded[1:], sharded[0].grad], [plain[1:], plain[0].grad], graph)


@pytest.mark.parametrize(("size", "seeds"), [(1, range(100)), (3, range(100, 140))])
def test_random_chains_equal_torch_in_value_and_gradient(ranks, size, seeds):
    ranks.run(size, compare_chains, seeds)
