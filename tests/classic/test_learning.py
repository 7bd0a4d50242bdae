"""The classic schedule in whole runs, against the stationary one and against PyG."""

import pytest
import torch
from safetensors.torch import load_file
from torch_geometric.nn.models import GCN as PygGCN

from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.train.config import parse_config
from dgcn.train.job import train
from dgcn.train.schedules import make_learner
from scripts.bench.schedules import classic_bytes, stationary_bytes
from tests.support.commands import read_metrics, train_on
from tests.support.graphs import Case, assert_matches

SEVEN_CLASSES = Case(vertices=101, edges=400, features=8, classes=7, weighted=True)
TWO_CLASSES = Case(vertices=50, edges=160, features=2, classes=2, seed=1)
DROPOUT = ["--hidden", 5, "--dropout", 0.5, "--input-dropout", 0.2, "--seed", 3]


def assert_same_run(ranks, size, folder, *flags):
    summaries, curves = [], []
    for schedule, processes in (("stationary", 1), ("classic", size)):
        summaries.append(train_on(ranks, processes, folder / schedule, *flags, "--schedule", schedule))
        curves.append([(line["loss"], line.get("val_loss", 0)) for line in read_metrics(folder / schedule)])
    torch.testing.assert_close(torch.tensor(curves[1]), torch.tensor(curves[0]), rtol=0, atol=1e-4)
    scores = [{name: value for name, value in summary.items() if name.startswith("test_")} for summary in summaries]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
    weights = [load_file(folder / schedule / "model.safetensors") for schedule in ("classic", "stationary")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "case"), [(1, SEVEN_CLASSES), (4, SEVEN_CLASSES), (9, SEVEN_CLASSES), (9, TWO_CLASSES)]
)
def test_the_run_equals_stationary_with_dropout_direction_and_scattered_masks(ranks, saved, tmp_path, size, case):
    assert_same_run(ranks, size, tmp_path, *saved(case), *DROPOUT, "--epochs", 20, "--eval-every", 10)


@pytest.mark.parametrize(
    ("labels", "flags"),
    [
        (None, ["--normalization=False", "--activations=False", "--no-bias"]),
        (None, ["--class-weights", "balanced", "--bucket-mib", 0]),
        (torch.rand(50, 3, generator=torch.Generator().manual_seed(0)).round(), []),
    ],
)
def test_other_operators_and_losses_equal_stationary(ranks, saved, tmp_path, labels, flags):
    graph = saved(TWO_CLASSES) if labels is None else saved(TWO_CLASSES, y=labels)
    assert_same_run(ranks, 4, tmp_path, *graph, *DROPOUT, "--epochs", 3, *flags)


def test_a_compressed_reducer_sums_the_gradient_blocks(ranks, saved, tmp_path):
    flags = [*saved(SEVEN_CLASSES), *DROPOUT, "--epochs", 4, "--schedule", "classic", "--eval-every", 0]
    train_on(ranks, 1, tmp_path / "exact", *flags)
    train_on(ranks, 4, tmp_path / "half", *flags, "--reducer", "fp16")
    exact, half = ([line["loss"] for line in read_metrics(tmp_path / run)] for run in ("exact", "half"))
    assert half == pytest.approx(exact, abs=1e-3)


# (graph, hidden width, layers): a symmetric graph, fewer vertices than ranks, and no edges.
ODD_CASES = [
    (Case(directed=False, weighted=True, seed=6), 4, 3),
    (Case(vertices=4, edges=5, classes=2, seed=4), 1, 2),
    (Case(vertices=12, edges=0, seed=5, order="natural"), 4, 1),
]


def differentiate(world):
    grid, results = Grid(world), []
    for case, hidden, layers in ODD_CASES:
        flags = f"--graph unread --schedule classic --dropout 0 --hidden {hidden} --layers {layers}"
        learner = make_learner(grid, case.source(), parse_config(flags.split()))
        learner.begin_epoch(1)
        share = learner.loss()
        share.backward()
        gradients = {name: parameter.grad for name, parameter in learner.model.named_parameters()}
        results.append((learner.model.state_dict(), share.detach(), gradients))
    return results


def test_the_ranks_shares_add_up_to_pygs_loss_and_gradients(ranks):
    for (case, hidden, layers), parts in zip(ODD_CASES, zip(*ranks.run(9, differentiate), strict=True), strict=True):
        whole, model = case.build(), PygGCN(case.features, hidden, layers, case.classes)
        states, shares, gradients = zip(*parts, strict=True)
        model.load_state_dict(states[0])
        out, training = model(whole.x, whole.edge_index, edge_weight=whole.edge_weight), whole.splits == 1
        loss = torch.nn.functional.cross_entropy(out[training], whole.y[training])
        loss.backward()
        assert_matches(sum(shares), loss, f"{case} loss")
        for name, parameter in model.named_parameters():
            assert_matches(sum(part[name] for part in gradients), parameter.grad, f"{case} {name}")


@pytest.mark.parametrize(("side", "weighted"), [(2, True), (3, False)])
def test_the_closed_forms_equal_the_byte_counter(ranks, saved, tmp_path, side, weighted):
    case = Case(vertices=18, edges=5000, features=12, classes=7)
    everyone, no_one = torch.ones(18, dtype=torch.bool), torch.zeros(18, dtype=torch.bool)
    complete = (1 - torch.eye(18)).nonzero().t()
    weights = {"edge_weight": torch.linspace(1, 2, 18 * 17)} if weighted else {}
    graph = saved(case, edge_index=complete, train_mask=everyone, val_mask=no_one, test_mask=no_one, **weights)
    flags = [*graph, "--grid", f"{side}x{side}", "--layers", 3, "--hidden", 6, "--epochs", 1, "--eval-every", 0]
    counts = {
        "classic": classic_bytes(side, 18, 18 * 17, [12, 6, 6, 7], weighted),
        "stationary": stationary_bytes(side, 18, [12, 6, 6, 7]),
    }
    for schedule, expected in counts.items():
        sent = train_on(ranks, side**2, tmp_path / schedule, *flags, "--schedule", schedule)["epoch_bytes"]
        # Each rank rounds its share of an all-reduce down to a whole byte.
        assert sent == pytest.approx(expected, abs=2 * side**2), schedule


@pytest.mark.parametrize(
    "flags",
    [
        "--grid 1x4",
        "--nproc 6",
        "--model sage",
        "--norm layer",
        "--residual",
        "--recompute",
        "--activation-bits 8",
        "--dtype bf16",
    ],
)
def test_flags_beyond_classic_are_refused_while_parsing(flags):
    parse_config(["--graph", "unread", *flags.split()])
    with pytest.raises(UsageError, match=f"classic.*{flags.split()[-1]}.*--schedule stationary"):
        parse_config(["--graph", "unread", "--schedule", "classic", *flags.split()])


def refusal(world, flags):
    with pytest.raises(UsageError) as caught:
        train(world, parse_config(flags))
    return str(caught.value)


@pytest.mark.parametrize(("size", "flags", "cause"), [(2, [], "1 or 4, not 2"), (4, ["--reducer", "signum"], "signum")])
def test_the_rest_is_refused_on_every_rank_before_any_file_is_touched(ranks, tmp_path, size, flags, cause):
    run = ["--graph", str(tmp_path / "missing.pt"), "--out", str(tmp_path / "run"), "--schedule", "classic"]
    for message in ranks.run(size, refusal, [*run, *flags]):
        assert cause in message
        assert "--schedule stationary" in message
    assert not list(tmp_path.iterdir())
