import os
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before NumPy loads; as for torch below

import pytest
import torch
from hypothesis import settings

from tests.support.ranks import RankPool

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton, here and in the ranks
torch.set_num_threads(1)  # idle threads spin on the other workers' cores; tests of threading ask for more


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def data_root():
    """The folder of small real graphs described in docs/contributing.md."""
    folder = os.environ.get("DGCN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set DGCN_TEST_DATA to the folder of real graphs")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DGCN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
