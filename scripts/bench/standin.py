"""Write a synthetic graph with a public dataset's dimensions, in Reddit's raw file layout.

    python -m scripts.bench.standin reddit data/Reddit [--scale 0.1]

The graph is a degree-corrected block model with log-normal degrees and shuffled vertex ids.
It is for timing, traffic and memory only: its accuracy says nothing about the real data.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

# vertices, stored entries, features, classes, train share, validation share, edge homophily
SHAPES = {
    "reddit": (232_965, 114_615_892, 602, 41, 0.659, 0.102, 0.76),
    "products": (2_449_029, 123_718_280, 100, 47, 0.080, 0.016, 0.81),
    "arxiv": (169_343, 2_315_598, 128, 40, 0.537, 0.176, 0.65),
}
BATCH = 10_000_000


def draw_stubs(labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each vertex as often as it is likely to end an edge, and where each class begins among them."""
    weight = np.minimum(rng.lognormal(0.0, 1.2, len(labels)), 100.0)
    stubs = np.repeat(np.arange(len(labels), dtype=np.int32), np.ceil(weight * 8).astype(np.int64))
    return stubs, np.searchsorted(labels[stubs], np.arange(labels.max() + 2))


def sample_edges(
    labels: np.ndarray, entries: int, homophily: float, rng: np.random.Generator
) -> tuple[sp.csr_matrix, np.ndarray]:
    """A symmetric pattern with no loops and about `entries` entries, and the order into which it has been shuffled.

    `labels` must be sorted.
    """
    n, (stubs, bounds) = len(labels), draw_stubs(labels, rng)
    upper = sp.csr_matrix((n, n), dtype=bool)
    while (missing := entries // 2 - upper.nnz) > entries // 2000:
        count = min(missing, BATCH)
        src = stubs[rng.integers(0, len(stubs), count)]
        inside = rng.random(count) < homophily
        low = np.where(inside, bounds[labels[src]], 0)
        high = np.where(inside, bounds[labels[src] + 1], len(stubs))
        dst = stubs[rng.integers(low, high)]
        keep = src != dst
        pairs = np.minimum(src, dst)[keep], np.maximum(src, dst)[keep]
        upper = upper + sp.csr_matrix((np.ones(keep.sum(), dtype=bool), pairs), shape=(n, n))
    order, whole = rng.permutation(n), upper + upper.T
    del upper
    shuffled = whole[order][:, order]
    shuffled.sort_indices()
    return shuffled, order


def sample_edges_on(
    device: str, labels: np.ndarray, entries: int, homophily: float, rng: np.random.Generator
) -> tuple[sp.csr_matrix, np.ndarray]:
    """As `sample_edges`, all at once and by sorting, which suits a GPU. It is another graph of the same kind."""
    import torch

    n, order = len(labels), rng.permutation(len(labels))
    arrays = *draw_stubs(labels, rng), labels, np.argsort(order)
    stubs, bounds, classes, shuffled = (torch.from_numpy(array).to(device).long() for array in arrays)
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    uniform = partial(torch.rand, generator=generator, device=device, dtype=torch.float64)
    upper = stubs[:0]
    while (missing := entries // 2 - len(upper)) > entries // 2000:
        src = stubs[(uniform(missing) * len(stubs)).long()]
        inside = uniform(missing) < homophily
        low = torch.where(inside, bounds[classes[src]], 0)
        high = torch.where(inside, bounds[classes[src] + 1], len(stubs))
        src, dst = shuffled[src], shuffled[stubs[low + (uniform(missing) * (high - low)).long()]]
        upper = torch.cat([upper, (torch.minimum(src, dst) * n + torch.maximum(src, dst))[src != dst]]).unique()
    keys = torch.cat([upper, upper % n * n + upper // n]).sort().values
    offsets = torch.searchsorted(keys, torch.arange(n + 1, device=device) * n)
    columns, offsets = (part.int().cpu().numpy() for part in (keys % n, offsets))
    return sp.csr_matrix((np.ones(len(columns), bool), columns, offsets), (n, n)), order


def write_standin(shape: str, out: Path, scale: float = 1.0, seed: int = 0, device: str = "cpu") -> None:
    n, entries, width, classes, train, val, homophily = SHAPES[shape]
    n = int(n * scale)
    entries = min(int(entries * scale), n * n // 20)
    rng = np.random.default_rng(seed)
    share = rng.lognormal(0.0, 0.7, classes)
    labels = np.sort(rng.choice(classes, n, p=share / share.sum()))
    sample = sample_edges if device == "cpu" else partial(sample_edges_on, device)
    adjacency, order = sample(labels, entries, homophily, rng)
    labels = labels[order]
    features = rng.standard_normal((n, width), dtype=np.float32)
    features += 0.05 * rng.standard_normal((classes, width), dtype=np.float32)[labels]
    split = rng.choice([1, 2, 3], n, p=[train, val, 1 - train - val])

    raw = out / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    np.savez(raw / "reddit_data.npz", feature=features, label=labels, node_types=split, node_ids=np.arange(n))
    sp.save_npz(raw / "reddit_graph.npz", adjacency.astype(np.int8).tocoo(), compressed=False)
    degree = np.diff(adjacency.indptr)
    print(f"{n} vertices, {adjacency.nnz} entries, degree median {np.median(degree):.0f} max {degree.max()} -> {raw}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies vertices and edges alike")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="a GPU draws the edges sooner, and draws others")
    write_standin(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
