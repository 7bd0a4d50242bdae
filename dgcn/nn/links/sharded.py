"""Link prediction on sharded tensors."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from dgcn._util.metric_names import BY_SOURCE
from dgcn.comm import together
from dgcn.errors import DataError, UsageError
from dgcn.graph import Graph, local_graph, vertex_rows
from dgcn.nn.links.decoder import PerceptronDecoder, decoder_of
from dgcn.nn.links.metrics import link_metrics
from dgcn.nn.links.objective import SliceLinks
from dgcn.sharded import Part, Rows, begin, from_local, part_of, rows_for, shared, to_local, wrap
from dgcn.summa import Decoder


class Links:
    """Losses, metrics and suggestions for link prediction, with no row held for a pair. All its calls are collective.

    Args:
        graph: from `dgcn.distribute`, with only the edges that may be learned from.
        decoder: by default, a pair's score is the dot product of its two vectors.
        loss: "bce", "bpr" or "softmax", as `--loss`.
        negatives: how many are drawn for each edge.
        num_sources: the graph is bipartite, and its first so many vertices are the sources. A store knows this itself.

    Shapes:
        z `[n, width]`, for the graph's n vertices. Edges and pairs are `[2, count]`, as `edge_index` is.
    """

    def __init__(
        self,
        graph: Graph,
        decoder: PerceptronDecoder | None = None,
        *,
        loss: str = "bce",
        negatives: int = 1,
        num_sources: int | None = None,
    ) -> None:
        if not isinstance(decoder, PerceptronDecoder | None):
            raise UsageError("the decoder is a PerceptronDecoder or None; apply any other to z[pairs[0]], z[pairs[1]]")
        self._vertices, self._decoder, self._ranks_targets = vertex_rows(graph), decoder, loss != "bce"
        self._family = self._vertices.family
        begin(self._family, f"links by {loss} with {negatives} negatives and {num_sources} sources")
        self._family.meet()
        self._own = SliceLinks(local_graph(graph), loss, negatives, num_sources)
        world = self._family.world
        self._ranks = Rows.of(self._family, world.size, torch.tensor([world.rank], device=world.device))

    def loss(self, z: Tensor, edges: Tensor | None = None, negatives: Tensor | None = None) -> Tensor:
        """The loss of `z`. A negative that is an edge of the graph is left out.

        Args:
            z: the vertices' vectors.
            edges: the positives, such as a batch; by default the graph's edges.
            negatives: `[2, count, k]` for `edges`, or for "bce" any `[2, count]`; by default they are drawn anew.
        """
        local, decoder = self._begin("the loss of links", z, edges, negatives)
        rows, own_edges = (None, None) if edges is None else self._pairs(edges, "edges")
        own_negatives = None
        if negatives is not None:
            if self._ranks_targets and (edges is None or negatives.shape[:2] != edges.shape):
                raise UsageError("this loss holds each edge against its own negatives: give edges, and [2, count, k]")
            own_negatives = self._pairs(negatives, "negatives", rows if self._ranks_targets else None, 3)[1]
            own_negatives = torch.atleast_3d(own_negatives)
        self._family.meet()
        share = self._own.loss_share(local, decoder, own_edges, own_negatives)
        return from_local(share.view(1), self._ranks, meets=True).sum()

    def negatives(self, edges: Tensor) -> Tensor:
        """`[2, count, k]`: the pairs that `loss` would draw for these `edges`. They are the same on every grid."""
        begin(self._family, "drawing negatives", edges)
        rows, own = self._pairs(edges, "edges")
        return wrap(self._family, Part(self._own.negatives(own).long(), rows, 1))

    def score(self, z: Tensor, pairs: Tensor) -> Tensor:
        """`[count]`: a logit for each of the `pairs`, which is differentiable in `z` and the decoder."""
        local, decoder = self._begin("scoring pairs", z, pairs)
        rows, own = self._pairs(pairs, "pairs")
        self._family.meet()
        return from_local(self._own.score(self._own.grid.ends(local), decoder, own), rows, meets=True)

    @torch.no_grad()
    def scores(
        self,
        z: Tensor,
        edges: Tensor,
        negatives: Tensor | None = None,
        metrics: Iterable[str] = ("auto",),
        *,
        known: Tensor | None = None,
    ) -> dict[str, float]:
        """Each of `metrics` by name, and NaN where it is undefined.

        Args:
            z: the vertices' vectors.
            edges: held-out edges.
            negatives: pairs that are no edges. Only "recall@K" and "ndcg@K" need none.
            metrics: as `--metric`.
            known: as for `top_k`.
        """
        metrics = list(metrics)
        by_source = tuple(f"{kind}@" for kind in BY_SOURCE)
        if negatives is None and not all(name.startswith(by_source) for name in metrics):
            raise UsageError("all metrics but recall@K and ndcg@K need negatives")
        local, decoder = self._begin(f"scoring by {', '.join(metrics)}", z, edges, negatives, known, exact=True)
        named = {"edges": edges, "negatives": negatives, "known edges": known}
        pairs = [self._pairs(each, name)[1] for name, each in named.items()]
        self._family.meet()
        return link_metrics(self._own, local, decoder, metrics, *pairs)

    @torch.no_grad()
    def top_k(self, z: Tensor, k: int, *, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The scores and the numbers of each vertex's best targets among those it has no edge to, both `[n, k]`.

        Equal scores go by the lower number. A row that runs out of targets ends with −∞ and −1, and in a bipartite
        graph the targets' own rows hold nothing else.

        Args:
            z: the vertices' vectors.
            k: how many for each vertex.
            known: further edges to leave out, such as the held-out ones.
        """
        if not 1 <= k <= self._vertices.size:
            raise UsageError(f"k lies between 1 and the {self._vertices.size:,} vertices, not at {k}")
        local, decoder = self._begin(f"the top {k}", z, known, exact=True)
        own, wanted = self._pairs(known, "known edges")[1], self._own.sources
        with together(self._family.world):
            if not local.isfinite().all():
                raise DataError("z is not finite, so its rows cannot be ranked")
        found = self._own.top_k(local, decoder, k, wanted, own)
        scores, ids = (
            from_local(part.new_full((len(local), k), none).index_put_((wanted,), part), self._vertices)
            for part, none in zip(found, (-torch.inf, -1), strict=True)
        )
        return scores, ids

    def _begin(self, name: str, z: Tensor, *pairs: Tensor | None, exact: bool = False) -> tuple[Tensor, Decoder]:
        """This rank's rows of z, and the decoder for them, which if `exact` has no dropout."""
        module, size = self._decoder, self._vertices.size
        if not isinstance(z, Tensor) or z.dim() != 2 or len(z) != size or not z.is_floating_point():
            found = f"{z.dtype}{list(z.shape)}" if isinstance(z, Tensor) else type(z).__name__
            raise UsageError(f"z is a matrix of floats with a row for each of the {size:,} vertices, not {found}")
        if module is not None and z.shape[1] != module.lins[0].in_features:
            raise UsageError(f"the decoder takes vectors of {module.lins[0].in_features}, and z has {z.shape[1]}")
        begin(self._family, name, z, *pairs, *(module.parameters() if module else ()))
        keys = None if exact else self._own.graph.dropout_keys
        local = to_local(z, self._vertices).to(self._family.world.device)
        return local, decoder_of(module, keys, partial(shared, family=self._family))

    def _pairs(
        self, pairs: Tensor | None, name: str, rows: Rows | None = None, most_dims: int = 2
    ) -> tuple[Rows, Tensor]:
        """Their layout, and this rank's share of them. None stands for no pairs."""
        family, size = self._family, self._vertices.size
        pairs = torch.empty(2, 0, dtype=torch.int64) if pairs is None else pairs
        if pairs.dtype not in (torch.int32, torch.int64) or not 2 <= pairs.dim() <= most_dims or len(pairs) != 2:
            raise UsageError(f"the {name} are integers of shape [2, count], not {pairs.dtype}{list(pairs.shape)}")
        part = part_of(pairs)
        rows = rows or (part.rows if part.dim == 1 else None) or rows_for(family, pairs.shape[1])
        own = part.at(rows, 1).to(family.world.device)
        family.meet()
        with together(family.world):
            if len(outside := own[(own < 0) | (own >= size)]):
                raise UsageError(f"the {name} name vertex {int(outside[0])}, and the graph has {size:,}")
        return rows, own
