from pathlib import Path

import numpy as np
import torch

import dgcn
from dgcn.partition.build import write_store
from dgcn.partition.request import GraphRequest
from dgcn.partition.store import open_store
from tests.partition.helpers import Dense
from tests.support.tables import read_record

MODELS = Path(__file__).with_name("models.py")


def fit(graph, out, **settings):
    """In this process, quickly."""
    return dgcn.fit(graph, out=out, **{"epochs": 4, "quiet": True, "threads": 1, "device": "cpu"} | settings)


def stored_as_trained(run, path, **request):
    """What `--edges` would store for the run, without the child process."""
    return write_store(GraphRequest(**request), path, schema=read_record(run)["schema"]).path


def tensors(store):
    """The features, edges and labels of an unweighted store, in the original order."""
    graph = Dense.of(open_store(store))
    edges = np.argwhere(graph.adjacency.T).T
    return torch.from_numpy(graph.features), torch.from_numpy(edges), graph
