"""The learned decoder."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from dgcn.errors import UsageError
from dgcn.kernels import KeyStream
from dgcn.summa import Decoder, DotProduct, Perceptron


class PerceptronDecoder(nn.Module):
    """Scores a pair of vertices by a perceptron on the product of their vectors, as OGB's `LinkPredictor` does.

        score(u, v) = W₁·dropout(relu(W₀·(z_u ⊙ z_v) + b₀)) + b₁

    Give it to `Links`, which applies it without holding a row for each pair.

    Args:
        in_channels: the width of the vertices' vectors.
        hidden_channels: that of its hidden layer.
        dropout: the rate on the hidden layer.

    Shapes:
        sources, targets `[pairs, in_channels]`. The output is `[pairs]`, of logits.
    """

    def __init__(self, in_channels: int, hidden_channels: int, dropout: float = 0.0) -> None:
        super().__init__()
        if min(in_channels, hidden_channels) < 1 or not 0 <= dropout < 1:
            raise UsageError(
                f"a decoder needs widths of at least 1 and a dropout rate in [0, 1), not {in_channels}, "
                f"{hidden_channels} and {dropout}"
            )
        self.lins = nn.ModuleList([nn.Linear(in_channels, hidden_channels), nn.Linear(hidden_channels, 1)])
        self.dropout = dropout

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        hidden = functional.dropout(self.lins[0](sources * targets).relu(), self.dropout, self.training)
        return self.lins[1](hidden).squeeze(-1)


def decoder_of(
    module: PerceptronDecoder | None, keys: KeyStream | None, share: Callable[[Tensor], Tensor] = lambda weight: weight
) -> Decoder:
    """For one use. Without a module it is the dot product, and without `keys` it has no dropout.

    `share` prepares a weight for a rank's own rows.
    """
    if module is None:
        return DotProduct()
    weight, bias, last_weight, last_bias = (
        share(getattr(lin, name)) for lin in module.lins for name in ("weight", "bias")
    )
    key = keys.draw() if keys and module.training and module.dropout else None
    return Perceptron(weight, bias, last_weight, last_bias, module.dropout, key)
