import pytest
import torch

from dgcn.comm import gather_json
from dgcn.grid import Grid


def grid_members(world, shape):
    grid = Grid(world, shape)
    total = torch.tensor([world.rank + 1.0])
    world.all_reduce(total, kind="control").wait()
    world.broadcast(total, 0, kind="control").wait()
    return gather_json(grid.row_group, world.rank), gather_json(grid.column_group, world.rank), total.item()


@pytest.mark.parametrize("repeat", range(3))
def test_rows_and_columns(ranks, repeat):
    assert ranks.run(6, grid_members, "2x3")[4] == ([3, 4, 5], [1, 4], 21.0)
