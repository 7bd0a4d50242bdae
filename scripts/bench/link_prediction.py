"""Link prediction beside PyG: test AUC on Cora and CiteSeer, the time of an epoch, and the cost of suggestions.

For the AUC, PyG splits the edges with its own `RandomLinkSplit`. For the time, it reads the store's training edges, and
runs on torch-sparse with a cached adjacency. Its negatives come from `negative_sampling`, as in its examples and OGB's,
or else from `torch.randint`, which is quicker but lets edges through.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dgcn._util.units import readable_memory, readable_seconds
from dgcn.comm import LocalCommunicator
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.nn import PerceptronDecoder
from dgcn.nn.links import SliceLinks
from dgcn.partition import ensure_store, from_arrays
from dgcn.partition.store import Store
from dgcn.summa import DotProduct
from dgcn.train.config import TrainConfig, parse_config
from dgcn.train.job import train
from dgcn.train.summary import peak_memory
from scripts.bench.common import print_table, run_training

CITATIONS = (("Cora", ""), ("CiteSeer", ""), ("Cora", "--random-features 1 --embedding-dim 64"))
DDI = "--embedding-dim 256 --decoder mlp --lr 0.005 --batch-size 65536"


def edges_and_features(store: Store) -> tuple[Tensor, Tensor]:
    count = store.facts.num_vertices
    rows = store.read_edges(0, count)
    edges = np.stack([rows.columns, np.repeat(np.arange(count), np.diff(rows.offsets))])
    return torch.from_numpy(edges), torch.from_numpy(store.read_features(0, count))


class InPyg(nn.Module):
    def __init__(self, config: TrainConfig, x: Tensor, edges: Tensor) -> None:
        from torch_geometric.nn import GCN
        from torch_sparse import SparseTensor

        super().__init__()
        self.options = options = config.model
        self.x, self.edges, self.positives = x, edges, edges[:, edges[0] < edges[1]]
        if options.embedding_dim:
            self.x = nn.Parameter(nn.init.xavier_uniform_(torch.empty(len(x), options.embedding_dim)))
        self.adjacency = SparseTensor.from_edge_index(edges, sparse_sizes=(len(x), len(x))).t()
        self.encoder = GCN(self.x.shape[1], options.hidden, options.layers, dropout=options.dropout, cached=True)
        self.decoder = (
            PerceptronDecoder(options.hidden, options.hidden, options.dropout) if options.decoder == "mlp" else None
        )
        self.optimizer = torch.optim.Adam(self.parameters(), config.updates.lr)

    def forward(self, *lists: Tensor) -> list[Tensor]:
        z = self.encoder(self.x, self.adjacency)
        decode = self.decoder or (lambda sources, targets: (sources * targets).sum(-1))
        return [decode(z[sources], z[targets]) for sources, targets in lists]

    def epoch(self, sampler: str = "sparse") -> None:
        from torch_geometric.utils import negative_sampling

        size, count = len(self.x), self.positives.shape[1]
        batches = torch.randperm(count).split(self.options.batch_size) if self.options.batch_size else [slice(None)]
        for batch in batches:
            edges = self.positives[:, batch]
            if sampler == "randint":
                negatives = torch.randint(size, edges.shape)
            else:
                negatives = negative_sampling(self.edges, size, edges.shape[1], method=sampler)
            good, bad = self.train()(edges, negatives)
            self.optimizer.zero_grad()
            (functional.softplus(-good).mean() + functional.softplus(bad).mean()).backward()
            self.optimizer.step()


def pygs_auc(config: TrainConfig, whole: Store) -> float:
    from sklearn.metrics import roc_auc_score
    from torch_geometric import seed_everything
    from torch_geometric.data import Data
    from torch_geometric.transforms import RandomLinkSplit

    seed_everything(config.loop.seed)
    edges, x = edges_and_features(whole)
    training, *held_out = RandomLinkSplit(0.05, 0.1, is_undirected=True)(Data(x, edges))
    model, curve = InPyg(config, x, training.edge_index), []
    for _ in range(config.loop.epochs):
        model.epoch()
        with torch.no_grad():
            scores = model.eval()(*(part.edge_label_index for part in held_out))
        curve.append([roc_auc_score(part.edge_label, own) for part, own in zip(held_out, scores, strict=True)])
    return max(curve)[1]


def accuracy(arguments: argparse.Namespace) -> None:
    def row(name: str, more: str) -> list[str]:
        graph, scores = ["--graph", name, "--root", str(arguments.data), *more.split()], []
        for seed in map(str, range(arguments.seeds)):
            with tempfile.TemporaryDirectory() as out:
                flags = ["--task", "link", "--hidden", "64", "--epochs", "100", "--seed", seed, "--data-seed", seed]
                config = parse_config([*graph, *flags, "--quiet", "--out", out])
                ours = train(LocalCommunicator(), config).summary["test_roc_auc"]
            scores.append((ours, pygs_auc(config, ensure_store(parse_config(graph).data))))
        means = [f"{100 * fmean(side):.1f} ± {100 * stdev(side):.1f}" for side in zip(*scores, strict=True)]
        return [name, f"`{more}`" if more else "", *means]

    print_table(["Graph", "Flags", "dgcn", "PyG"], (row(*case) for case in CITATIONS))


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speed(arguments: argparse.Namespace) -> None:
    def row(name: str, graph: Path, more: str, sampler: str) -> list[str]:
        flags = ["--graph", str(graph), "--task", "link", *more.split(), "--eval-every", "0"]
        ours, config = run_training(*flags, "--epochs", 3), parse_config(flags)
        edges, x = edges_and_features(ensure_store(config.data))
        model = InPyg(config, x, edges)
        model(edges[:, :1])[0].sum().backward()  # which caches the adjacency and its transpose
        theirs = [
            median(seconds_of(lambda each=each: model.epoch(each)) for _ in range(arguments.epochs))
            for each in (sampler, "randint")
        ]
        peers = [f"{readable_seconds(each)}, {each / ours.epoch_seconds:.1f}×" for each in theirs]
        memory = readable_memory(max(ours.summary["peak_memory_bytes"]))
        return [name, f"`{more}`", readable_seconds(ours.epoch_seconds), memory, *peers]

    cases = (
        ("ogbl-ddi", arguments.data / "ogbl-ddi/ddi.npz", DDI, "dense"),
        ("Reddit-shaped at 0.1", arguments.reddit, "--hidden 64", "sparse"),
    )
    print_table(["Graph", "Flags", "dgcn", "Peak", "PyG", "PyG with `randint`"], (row(*case) for case in cases))


@torch.no_grad()
def suggestions(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    size = arguments.vertices
    ends = np.random.default_rng(0).integers(0, size, (2, 10 * size))
    links = SliceLinks(LocalGraph(Grid(LocalCommunicator()), from_arrays(size, *np.hstack([ends, ends[::-1]]))))
    z, none = torch.randn(size, arguments.width), torch.empty(2, 0)

    def products(height: int, width: int) -> None:
        tile = torch.empty(height * width)
        for sources in z.split(height):
            for targets in z.split(width):
                torch.mm(sources, targets.t(), out=tile[: len(sources) * len(targets)].view(len(sources), -1))

    works = {
        "Top 10": lambda: links.top_k(z, DotProduct(), 10, links.sources, none),
        "Products alone, in the same tiles": lambda: products(4096, 256),
        "In tiles of 2,048²": lambda: products(2048, 2048),
    }
    times = [
        median(each) for each in zip(*([seconds_of(work) for work in works.values()] for _ in range(3)), strict=True)
    ]
    cells = [*map(readable_seconds, times), f"{times[0] / min(times[1:]):.2f}×", readable_memory(peak_memory())]
    print_table([*works, "Over the faster", "Peak memory"], [cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {work: commands.add_parser(work.__name__) for work in (accuracy, speed, suggestions)}
    for work, own in parsers.items():
        own.set_defaults(work=work)
        if work is not suggestions:
            own.add_argument("data", type=Path, help="the folder of real graphs")
    parsers[accuracy].add_argument("--seeds", type=int, default=20)
    parsers[speed].add_argument("reddit", type=Path, help="the Reddit-shaped graph at scale 0.1")
    parsers[speed].add_argument("--epochs", type=int, default=1, help="of PyG")
    parsers[suggestions].add_argument("--vertices", type=int, default=100_000)
    parsers[suggestions].add_argument("--width", type=int, default=64)
    arguments = parser.parse_args()
    arguments.work(arguments)


if __name__ == "__main__":
    main()
