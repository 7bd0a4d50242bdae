import pytest

from tests.support.runs import save_store


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Stores a case, with some of its PyG attributes replaced, and returns the flags that read it."""

    def save(case, **attributes):
        path = tmp_path_factory.mktemp("graph") / "store"
        save_store(case.build().as_pyg().update(attributes), path)
        return ["--graph", path]

    return save
