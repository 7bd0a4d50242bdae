import pytest
import torch


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saves a case as a PyG graph, with some attributes replaced, and returns the flags that read it."""

    def save(case, **attributes):
        path = tmp_path_factory.mktemp("graph") / "graph.pt"
        torch.save(case.build().as_pyg().update(attributes), path)
        return ["--graph", path]

    return save
