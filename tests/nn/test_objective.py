import math

import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional
from torch_geometric.data import Data

import dgcn
from dgcn.nn import Objective, probabilities
from tests.nn.support import alone
from tests.support.graphs import assert_matches

SIZE = 80
CLASSIFICATION = ["accuracy", "micro_f1", "macro_f1", "roc_auc", "average_precision"]
PROBLEMS = [
    *(("multiclass", weights) for weights in (None, "balanced", [1.0, 0.0, 2.5, 4.0])),
    *((kind, None) for kind in ("binary", "one logit", "regression", "one target")),
    *(("multilabel", weights) for weights in (None, "balanced")),
]


def make_problem(kind):
    """Outputs with many ties, labels of which the first rows are missing, and a mask."""
    torch.manual_seed(1)
    width = {"binary": 2, "one logit": 1, "one target": 1}.get(kind, 4)
    outputs = (3 * torch.randn(SIZE, width)).round() / 2
    if kind == "multiclass":
        outputs += torch.rand(SIZE, width) / 10
    if kind in ("regression", "one target"):
        y = outputs + torch.randn(SIZE, width) + 100
        outputs += 100
    else:
        y = (torch.rand(SIZE, 4) < 0.3).float() if kind == "multilabel" else torch.randint(max(2, width), (SIZE,))
    y[:5] = torch.nan if y.is_floating_point() else -1
    data = Data(edge_index=torch.zeros(2, 0, dtype=torch.long), y=y.squeeze(-1), num_nodes=SIZE)
    data.train_mask = torch.rand(SIZE) < 0.7
    return outputs.squeeze(-1), data


def evaluate(world, shape):
    grid, results = dgcn.Grid(world, shape), []
    for kind, weights in PROBLEMS:
        whole, data = make_problem(kind)
        graph = dgcn.distribute(data, grid)
        names = ["rmse", "mae", "r2"] if kind in ("regression", "one target") else CLASSIFICATION
        objective = Objective(graph, graph.train_mask, class_weights=weights)
        for rows in (slice(None), graph.train_mask):
            outputs = whole[graph.origins].requires_grad_()
            loss = objective.loss(outputs[rows])
            (2 * loss).backward()
            results.append(
                (loss.item(), graph.gather(outputs.grad / 2), objective.scores(outputs[rows], [*names, "loss"]))
            )
    return results


def reference(kind, weights, out, y):
    """torch's loss, and scikit-learn's scores."""
    values = out.detach()
    if kind in ("regression", "one target"):
        y64, values = y.double(), values.double()
        scores = {"mae": metrics.mean_absolute_error(y64, values), "r2": metrics.r2_score(y64, values)}
        return functional.mse_loss(out, y), {"rmse": metrics.mean_squared_error(y64, values) ** 0.5, **scores}
    if kind == "multilabel":
        weight = weights and (1 - y).sum(0) / y.sum(0)
        loss = functional.binary_cross_entropy_with_logits(out, y, pos_weight=weight)
        predicted, ranked = values > 0, (y, values)
    elif kind == "one logit":
        loss, predicted, ranked = functional.binary_cross_entropy_with_logits(out, y.float()), values > 0, (y, values)
    else:
        if weights == "balanced":
            weights = compute_class_weight("balanced", classes=y.unique().numpy(), y=y.numpy()).tolist()
        loss, predicted = functional.cross_entropy(out, y, weights and torch.tensor(weights)), values.argmax(1)
        ranked = (y, values[:, 1] - values[:, 0]) if kind == "binary" else (functional.one_hot(y), values.softmax(1))
    return loss, {
        "accuracy": (predicted == y).double().mean().item(),
        **{f"{mean}_f1": metrics.f1_score(y, predicted.long(), average=mean) for mean in ("micro", "macro")},
        "roc_auc": metrics.roc_auc_score(*ranked),
        "average_precision": metrics.average_precision_score(*ranked),
    }


@pytest.mark.parametrize(("size", "shape"), [(1, "1x1"), (3, "1x3")])
def test_losses_and_scores_equal_torch_and_scikit_learn(ranks, size, shape):
    by_rank = ranks.run(size, evaluate, shape)
    for index, (kind, weights) in enumerate(PROBLEMS):
        outputs, data = make_problem(kind)
        rows = data.train_mask & (torch.arange(SIZE) >= 5)
        loss, scores = reference(kind, weights, outputs.requires_grad_()[rows], data.y[rows])
        loss.backward()
        for variant in (2 * index, 2 * index + 1):
            value, gradient, found = by_rank[0][variant]
            assert all(results[variant][::2] == (value, found) for results in by_rank)
            assert value == pytest.approx(loss.item(), rel=1e-5), (kind, weights)
            assert found == pytest.approx({**scores, "loss": loss.item()}, rel=1e-5), (kind, weights)
            assert_matches(gradient, outputs.grad, f"{kind} {weights}")


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1), (torch.bfloat16, 1 / 3), (torch.float16, 1000)])
def test_narrow_outputs_have_the_loss_of_their_values_in_float32(dtype, factor):
    for kind, weights in PROBLEMS:
        whole, data = make_problem(kind)
        graph = dgcn.distribute(data, alone())
        rows, whole = torch.arange(SIZE) >= 5, (2 * whole).to(dtype)
        wide = whole.float().requires_grad_()
        expected, _ = reference(kind, weights, wide[rows], data.y[rows])
        (factor * expected).backward()
        outputs = whole[graph.origins].requires_grad_()
        objective = Objective(graph, class_weights=weights)
        loss = objective.loss(outputs)
        (factor * loss).backward()
        assert loss.dtype == torch.float32
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5), (kind, weights)
        assert objective.scores(outputs) == objective.scores(outputs.float())
        gradient = graph.gather(outputs.grad).float()
        torch.testing.assert_close(gradient, wide.grad, rtol=torch.finfo(dtype).eps, atol=factor * 1e-8)


def own_loss(world):
    outputs, data = make_problem("multiclass")
    graph = dgcn.distribute(data, dgcn.Grid(world))
    outputs = outputs[graph.origins].requires_grad_()
    loss = dgcn.mean_loss(outputs[graph.origins < 3].square(), graph)
    loss.backward()
    return loss.item(), graph.gather(outputs.grad)


def test_a_loss_of_ones_own_is_a_global_mean_even_where_ranks_have_no_terms(ranks):
    outputs = make_problem("multiclass")[0].requires_grad_()
    expected = outputs[:3].square().mean()
    expected.backward()
    for loss, gradient in ranks.run(6, own_loss):
        assert loss == pytest.approx(expected.item())
        assert_matches(gradient, outputs.grad, "gradient")


def test_single_missing_entries_count_for_nothing():
    y = torch.tensor([[1, 0], [torch.nan, 1], [0, torch.nan], [0, 0]])
    outputs = torch.tensor([[2.0, -1], [9, 1], [-3, 9], [3, -2]])
    graph = dgcn.distribute(Data(edge_index=torch.tensor([[0], [1]]), y=y, num_nodes=4), alone())
    known = ~y.isnan()
    expected = {"accuracy": 5 / 6, "micro_f1": 4 / 5, "roc_auc": (0.5 + 1) / 2}
    expected["loss"] = functional.binary_cross_entropy_with_logits(outputs[known], y[known]).item()
    assert Objective(graph).scores(outputs, expected) == pytest.approx(expected)


def test_defaults_follow_the_task_and_undefined_scores_are_nan():
    defaults = {"multiclass": "accuracy", "binary": "roc_auc", "multilabel": "micro_f1", "regression": "rmse"}
    for kind, metric in defaults.items():
        outputs, data = make_problem(kind)
        graph = dgcn.distribute(data, alone())
        assert dgcn.score(outputs, graph) == dgcn.score(outputs, graph, metric=metric)
    outputs, data = make_problem("binary")
    graph = dgcn.distribute(data, alone())
    assert math.isnan(dgcn.score(outputs, graph, graph.y == 1))
    assert math.isnan(dgcn.score(outputs * torch.nan, graph))
    assert torch.equal(probabilities(outputs, "multiclass"), outputs.softmax(1))
    assert torch.equal(probabilities(outputs, "multilabel"), outputs.sigmoid())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out, graph: dgcn.loss(out[:, :3], graph), "4 classes, but the model has 3"),
        (lambda out, graph: dgcn.loss(out[:7], graph, graph.train_mask), "a row for each"),
        (lambda out, graph: dgcn.loss(out, graph, torch.tensor([1, 2])), "torch.isin"),
        (lambda out, graph: dgcn.loss(out, graph, graph.y > 9), "no vertex in the mask"),
        (lambda out, graph: dgcn.loss(out, graph, class_weights=[1, 2]), "2 class weights"),
        (lambda out, graph: dgcn.loss(out, graph, class_weights=[1, 2, -1, 1]), "not negative"),
        (lambda out, graph: dgcn.loss(out, graph, class_weights=[0] * 4), "non-zero weight"),
        (lambda out, graph: dgcn.score(out, graph, metric="rmse"), "does not fit a multiclass task"),
        (lambda out, graph: dgcn.loss(out, graph.y), "dgcn.distribute returns, not a ShardedTensor"),
        (lambda out, graph: dgcn.wrap(torch.nn.Identity(), graph), "dgcn.start returns, not a Data"),
        (lambda out, graph: dgcn.mean_loss(out.sum(), graph), "reduction='none'"),
    ],
)
def test_misuse_is_named(call, message):
    outputs, data = make_problem("multiclass")
    with pytest.raises(dgcn.DgcnError, match=message):
        call(outputs, dgcn.distribute(data, alone()))
