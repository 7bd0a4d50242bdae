"""A small graph in CSV files as users have them, with text ids and classes that are easy to learn."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dgcn.partition.build import write_store
from dgcn.partition.request import GraphRequest
from tests.partition.helpers import table


@dataclass(frozen=True)
class Tables:
    group: np.ndarray
    signal: np.ndarray
    """A noisy one-hot code of the group."""
    edges: list

    @classmethod
    def draw(cls, count=240, shares=(1 / 3,) * 3, noise=0.5, seed=0):
        rng = np.random.default_rng(seed)
        group = rng.choice(len(shares), count, p=shares)
        signal = 2 * np.eye(len(shares))[group] + rng.normal(0, noise, (count, len(shares)))
        ends = [(u, rng.choice(np.flatnonzero(group == group[u]))) for u in range(count) for _ in range(4)]
        return cls(group, signal, sorted({(min(pair), max(pair)) for pair in ends}))

    def write(self, folder, rows=None, name="v{}".format, **columns):
        """Returns the request's fields. `rows` are the vertices to keep, and a column of None is left out."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        rows = range(len(self.group)) if rows is None else rows
        usual = {**dict(zip("abc", self.signal.T, strict=False)), "label": np.array(list("xyz"))[self.group]}
        columns = {title: values for title, values in (usual | columns).items() if values is not None}
        lines = [(name(row), *(values[row] for values in columns.values())) for row in rows]
        (folder / "nodes.csv").write_text(table(lines, ["id", *columns]))
        kept = set(rows)
        edges = [(name(u), name(v), 1 + (u + v) % 5) for u, v in self.edges if u in kept and v in kept]
        (folder / "edges.csv").write_text(table(edges, ["source", "target", "weight"]))
        return {"edges": str(folder / "edges.csv"), "features": str(folder / "nodes.csv")}

    def files(self, folder, **options):
        return [word for flag, path in self.write(folder, **options).items() for word in (f"--{flag}", path)]

    def store(self, folder, flags=None, **options):
        """Written here, which spares each run the child process that would write one."""
        request = GraphRequest(**self.write(folder, **options), **flags or {})
        return ["--graph", write_store(request, Path(folder, "store")).path]


def read_record(run):
    return json.loads(Path(run, "run.json").read_text())
