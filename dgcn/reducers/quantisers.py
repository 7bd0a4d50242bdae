from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dgcn.quantise import round_stochastic
from dgcn.reducers.codings import sum_levels
from dgcn.reducers.compressor import Compressor, Context, Result
from dgcn.reducers.wire import Exchange, Max


@dataclass
class SharedScale(Compressor):
    bits: int = 8

    def exchange(self, x: Tensor, context: Context) -> Exchange[Result]:
        x, top = x.view(-1), 2**self.bits - 1
        scale = yield Max(x.abs().max().nan_to_num(torch.inf, torch.inf), preliminary=True)
        noise = torch.rand(x.shape, generator=context.local_generator(), device=x.device)
        levels = round_stochastic((x / scale).nan_to_num(0) * top, noise)
        total = yield from sum_levels(levels, top, context.size)
        return Result(total * (scale / top))
