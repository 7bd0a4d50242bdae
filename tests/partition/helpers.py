"""Stores written in this process, and read back as dense arrays in the natural order."""

import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from dgcn.partition import GraphRequest
from dgcn.partition.build import write_store
from dgcn.partition.stamps import Stamps


@contextlib.contextmanager
def watching_files(opened):
    def watched(function):
        def call(file, *args, **options):
            if isinstance(file, str | Path):
                opened.add(Path(file).absolute())
            return function(file, *args, **options)

        return call

    with mock.patch("builtins.open", watched(open)), mock.patch("io.open", watched(open)):
        yield


class Folder:
    def __init__(self, path):
        self.path, self._numbers = Path(path), itertools.count()

    def file(self, content, name=None):
        """Text, bytes, an array, or a dict of arrays."""
        suffix = {np.ndarray: "npy", dict: "npz"}.get(type(content), "csv")
        path = self.path / (name or f"file{next(self._numbers)}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            np.save(path, content)
        elif isinstance(content, dict):
            np.savez(path, **content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def store(self, schema=None, parts=None, **flags):
        """A file's flag takes a path, or the content for `file`."""
        for name in ("edges", "features", "labels", "splits"):
            if name in flags and not isinstance(flags[name], Path):
                flags[name] = self.file(flags[name])
        request = GraphRequest(**{name: str(v) if isinstance(v, Path) else v for name, v in flags.items()})
        request.check()
        path, stamps, opened = self.path / f"store{next(self._numbers)}", Stamps(), set()
        with watching_files(opened):
            store = write_store(request, path, parts=parts, schema=schema, stamps=stamps)
        sources = {file for file in opened if self.path in file.parents and file.parent != path and file.is_file()}
        assert sources <= set(stamps.files), "a reader opened a file that the cache would not watch"
        return store

    def graph(self, **flags):
        return Dense.of(self.store(**flags))


@dataclass
class Dense:
    adjacency: np.ndarray
    """[destination, source], with the self-loops on the diagonal."""
    features: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    ids: list
    store: object

    @classmethod
    def of(cls, store):
        count = store.facts.num_vertices
        vertices, edges = store.read_vertices(0, count), store.read_edges(0, count)
        adjacency = np.zeros((count, count), np.float32)
        rows = np.repeat(np.arange(count), np.diff(edges.offsets))
        np.add.at(adjacency, (rows, edges.columns), 1 if edges.weights is None else edges.weights)
        np.add.at(adjacency, (edges.loop_rows, edges.loop_rows), edges.loop_weights)
        back = np.argsort(vertices.origins)
        features, ids = store.read_features(0, count)[back], store.read_ids(0, count)[back].tolist()
        return cls(adjacency[back][:, back], features, vertices.labels[back], vertices.splits[back], ids, store)

    @property
    def notes(self):
        return "\n".join(self.store.notes)

    @property
    def classes(self):
        return [self.store.schema["class_names"][label] if label >= 0 else None for label in self.labels]


def table(rows, header=None, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in ([header] if header else []) + list(rows))
