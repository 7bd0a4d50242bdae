"""Integer levels to bytes and back, without a loop over elements."""

from __future__ import annotations

import torch
from torch import Tensor

from dgcn.reducers.wire import Exchange, Sum


def sum_levels(levels: Tensor, largest: int, size: int, always_lanes: bool = False) -> Exchange[Tensor]:
    """All-reduce whole numbers in [−largest, largest], in int8 if their sum fits it and otherwise in lanes."""
    if size * largest <= 127 and not always_lanes:
        return (yield Sum(levels.to(torch.int8))).float()
    width = (2 * size * largest).bit_length()
    shifts = torch.arange(0, 63 // width * width, width, device=levels.device).unsqueeze(1)
    count = levels.numel()
    fields = levels.new_zeros(-(-count // len(shifts)) * len(shifts), dtype=torch.int64)
    fields[:count] = levels.add(largest)
    words = yield Sum(fields.view(len(shifts), -1).bitwise_left_shift_(shifts).sum(0))
    del fields
    sums = (words >> shifts).bitwise_and_((1 << width) - 1).view(-1)[:count]
    return sums.sub_(size * largest).float()
