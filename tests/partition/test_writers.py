"""Random graphs, saved by the usual libraries, give the right graph or a question whose flag then does.

`DGCN_WRITER_SEEDS=2000` runs more seeds.
"""

import json
import os
import shutil
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse

from dgcn._util.flags import spelled
from dgcn.errors import DataError
from tests.partition.helpers import Folder

SEEDS = int(os.environ.get("DGCN_WRITER_SEEDS", 60))
NAMES = "ash birch cedar elm fir hazel Köln door key wall roof to end lock oak pine yew teak larch São_Paulo".split()  # noqa: SIM905


@dataclass
class Truth:
    ids: np.ndarray
    ends: np.ndarray
    """E×2 positions among the ids."""
    features: np.ndarray
    labels: np.ndarray
    numbered: bool

    @classmethod
    def draw(cls, rng):
        count = int(rng.integers(6, len(NAMES) + 1))
        kind = pick(rng, "numbered", "numbered", "numbered", "gaps", "coded", "words")
        gaps = np.sort(rng.choice(5000, count, replace=False)) + 2
        ids = {"numbered": np.arange(count), "gaps": gaps, "coded": np.char.add("n", gaps.astype(str))}.get(kind)
        ring = rng.permutation(count)  # So that the edges name every vertex.
        ends = np.vstack([np.c_[ring, np.roll(ring, 1)], rng.integers(count, size=(rng.integers(2 * count), 2))])
        ends = np.unique(np.sort(ends[ends[:, 0] != ends[:, 1]]), axis=0)
        ends = pick(rng, ends, rng.permutation(ends), np.unique(np.vstack([ends, ends[:, ::-1]]), axis=0))
        shape = count, int(rng.integers(1, 5))
        features = pick(rng, rng.normal(size=shape).round(3) + 0.0005, rng.integers(2, size=shape))
        labels = rng.permutation(np.arange(count) % int(rng.integers(2, 4)))
        labels = pick(rng, labels, np.array(["cat", "dog", "emu"])[labels])
        return cls(rng.permutation(NAMES)[:count] if ids is None else ids, ends, features, labels, kind == "numbered")

    @property
    def adjacency(self):
        matrix = np.zeros((len(self.ids),) * 2, np.int64)
        matrix[tuple(self.ends.T)] = 1
        return matrix | matrix.T


def pick(rng, *options):
    return options[rng.integers(len(options))]


def save_frame(frame, path, rng, has_ids):
    """Returns the file, the flags for its header and delimiter, and the column of its index, which may hold ids."""
    index, way = has_ids or bool(rng.integers(2)), pick(rng, "csv", "csv", "csv", "parquet", "json", "arrow")
    if way == "csv" and has_ids and frame.index.name and rng.integers(3) == 0:
        frame.reset_index().to_csv(path := path.with_suffix(".csv"))
        return path, {"header": True}, frame.index.name
    if way == "csv":
        header = pick(rng, True, True, False)
        layout = pick(rng, {}, {}, {"sep": "\t"}, {"sep": " "}, {"sep": ";", "decimal": ","})
        options = pick(rng, {}, {}, {"quoting": 1}, {"encoding": "utf-8-sig"}, {"encoding": "utf-16"})
        frame.to_csv(
            path := path.with_suffix(pick(rng, ".csv", ".csv.gz")), index=index, header=header, **layout, **options
        )
        return path, {"header": header, "delimiter": layout.get("sep", "comma")}, 0 if index else None
    frame = frame.rename(columns=str)
    if way == "parquet":
        frame.to_parquet(path := path.with_suffix(".parquet"), index=None if index else False)
        return path, {"header": True}, frame.index.name or ("__index_level_0__" if has_ids else None)
    frame = frame.reset_index(names=frame.index.name or "id") if has_ids else frame
    if way == "arrow":
        pyarrow.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), path := path.with_suffix(".csv"))
    else:
        options = pick(rng, {"orient": "records"}, {"orient": "records", "lines": True}, {"orient": "split"}, {})
        named = not frame.columns[0].isdigit()  # Numbered both ways, an object of objects is from id to record.
        frame.to_json(path := path.with_suffix(".json"), **(options if named else {"orient": "records"}))
    return path, {"header": True}, frame.columns[0] if has_ids else None


def save_edges(truth, path, rng):
    """Returns the file, and the flags that would settle any question about it."""
    pairs, count = truth.ids[truth.ends], len(truth.ids)
    way = pick(rng, *["pandas"] * 4, "networkx", "networkx", "numpy", "matrix", *["scipy"] * truth.numbered)
    if way == "pandas":
        frame = pd.DataFrame(pairs, columns=pick(rng, None, ["source", "target"], ["left", "right"], ["u_id", "v_id"]))
        if rng.integers(3) == 0:
            frame[pick(rng, "weight", "kind") if frame.columns[0] else 2] = pick(rng, rng.random(len(frame)), "near")
        path, form, index = save_frame(frame, path, rng, False)
        first = int(index == 0)
        return path, {**form, "edge_layout": "list", "source_column": first, "target_column": first + 1}
    graph, path = nx.Graph(pairs.tolist()), path.with_suffix(".txt")
    if way == "networkx":
        nx.set_edge_attributes(graph, 1.5, "weight")
        nx.write_edgelist(graph, path, **pick(rng, {}, {"data": False}, {"data": ["weight"]}, {"delimiter": ","}))
        return path, {"header": False, "edge_layout": "list"}
    if way == "numpy":
        rows, options = bool(rng.integers(2)), {"delimiter": pick(rng, " ", ",", "\t"), "encoding": "utf-8"}
        options |= {"fmt": pick(rng, "%d", "%.18e") if pairs.dtype.kind == "i" else "%s"}
        options |= {"header": options["delimiter"].join(["src", "dst"])} if not rows and rng.integers(2) else {}
        np.savetxt(path, pairs.T if rows else pairs, **options)
        return path, {"header": False, "edge_layout": "rows" if rows else "list"}
    if way == "matrix":
        bare = truth.numbered and bool(rng.integers(2))
        if bare:
            np.savetxt(path, truth.adjacency, pick(rng, "%d", "%.18e"), pick(rng, " ", ","))
        else:
            nx.to_pandas_adjacency(graph, dtype=pick(rng, int, float)).to_csv(path)
        return path, {"header": not bare, "edge_layout": "matrix"}
    matrix = scipy.sparse.coo_matrix((np.ones(len(pairs)), truth.ends.T), (count, count))
    save, suffix = pick(rng, (scipy.sparse.save_npz, ".npz"), (scipy.io.mmwrite, ".mtx"))
    save(path.with_suffix(suffix), matrix.asformat(pick(rng, "coo", "csr", "csc")))
    return path.with_suffix(suffix), {}


def save_rows(values, names, truth, path, rng):
    way = pick(rng, "keyed", "keyed", *["plain", "numpy"] * truth.numbered, "object")
    if way == "object":
        path.with_suffix(".json").write_text(json.dumps(dict(zip(truth.ids.tolist(), values.tolist(), strict=True))))
        return path.with_suffix(".json"), {"feature_lists": "values"}
    if way == "numpy":
        form = "%s" if values.dtype.kind == "U" else pick(rng, "%.18e", "%g")
        np.savetxt(path := path.with_suffix(".txt"), values, form, pick(rng, " ", ","))
        return path, {"header": False, "id_column": "none"}
    frame = pd.DataFrame(values, columns=pick(rng, None, names))
    if way == "keyed":
        frame = frame.set_index(pd.Index(truth.ids, name=pick(rng, None, "id", "tree")))
        frame = frame.sample(frac=1, random_state=0) if not truth.numbered else frame
    path, form, index = save_frame(frame, path, rng, way == "keyed")
    index = -1 - frame.shape[1] if index == 0 else index  # A column that is called 0 would outrank the position.
    return path, {**form, "id_column": "none" if index is None else index}


def answered(flags, question, truths):
    """The flags, with the true value of each one that the question names for a file that it names."""
    flags = dict(flags)
    for role, (path, truth) in truths.items():
        for name, value in truth.items():
            if path.name not in question or spelled(name) not in question:
                continue
            if name == "header":
                name = "header" if value else "no_header"
                flags[name] = ",".join(sorted({role, *filter(None, flags.get(name, "").split(","))}))
            elif name == "feature_lists":
                flags[name] = value
            else:
                flags[name] = sorted({f"{role}={value}", *flags.get(name, ())})
    return flags


def read_asking(folder, truths):
    flags = {role: path for role, (path, _) in truths.items()}
    while True:
        try:
            return folder.graph(**flags)
        except DataError as error:
            question = str(error)
        settled = answered(flags, question, truths)
        assert settled != flags, question
        flags = settled


def check(seed, path):
    rng, folder = np.random.default_rng(seed), Folder(path)
    truth = Truth.draw(rng)
    truths = {"edges": save_edges(truth, path / "edges", rng)}
    if rng.integers(4):
        names = [f"x{column}" for column in range(truth.features.shape[1])]
        truths["features"] = save_rows(truth.features, names, truth, path / "features", rng)
    if rng.integers(4):
        truths["labels"] = save_rows(truth.labels, [pick(rng, "label", "kind")], truth, path / "labels", rng)
    graph = read_asking(folder, truths)
    from_1 = truths["edges"][0].suffix == ".mtx" and graph.ids[0] == 1
    assert sorted(graph.ids) == sorted((truth.ids + 1 if from_1 else truth.ids).tolist())
    order = list(range(len(graph.ids))) if from_1 else [graph.ids.index(name) for name in truth.ids.tolist()]
    np.testing.assert_array_equal(graph.adjacency[np.ix_(order, order)], truth.adjacency)
    if "features" in truths:
        np.testing.assert_allclose(graph.features[order], truth.features, rtol=1e-5)
    if "labels" in truths:
        assert [graph.classes[vertex] for vertex in order] == list(map(str, truth.labels.tolist()))


@pytest.mark.parametrize("start", range(0, SEEDS, 20))
def test_no_saved_graph_is_misread(folder, start):
    for seed in range(start, min(start + 20, SEEDS)):
        (path := folder.path / f"seed-{seed}").mkdir()
        check(seed, path)
        shutil.rmtree(path)
