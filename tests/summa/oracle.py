"""Dense algebra on the whole graph, written without the product's own parts."""

import torch

from dgcn.summa import MeanAggregation, Normalised, SumAggregation

OPERATORS = {"symmetric": Normalised(), "mean": MeanAggregation(), "sum": SumAggregation()}


def adjacency(case, weighted):
    """Row = destination, with the loops on the diagonal."""
    whole = case.build()
    matrix = torch.zeros(case.vertices, case.vertices, dtype=torch.float64)
    sources, destinations = whole.edge_index
    matrix[destinations, sources] = whole.edge_weight.double() if weighted and case.weighted else 1.0
    return matrix


def operator_matrix(case, name):
    matrix = adjacency(case, weighted=name != "mean")
    if name == "mean":
        return matrix / matrix.sum(1, keepdim=True).clamp(min=1)
    if name == "symmetric":
        matrix += torch.diag((matrix.diagonal() == 0).double())
        root = matrix.sum(1).rsqrt()
        return root[:, None] * matrix * root
    return matrix


def reaches(case, count):
    """Masks of the vertices within 0, 1, ... hops of a training vertex; from 95% of them on, all."""
    pattern, mask, masks = adjacency(case, False) > 0, case.build().splits == 1, []
    for _ in range(count):
        masks.append(mask | (mask.sum() >= 0.95 * case.vertices))
        mask = masks[-1] | pattern[masks[-1]].any(0)
    return masks


def rows_needed(case, owners, columns, outputs):
    """The fewest rows that must cross between ranks, when rank (i, j) multiplies its block for the outputs."""
    operands, sums = set(), set()
    for source, destination in case.build().edge_index.T.tolist():
        if source != destination and outputs[destination]:
            holder = owners[destination] // columns * columns + owners[source] % columns
            operands |= {(source, holder)} - {(source, owners[source])}
            sums |= {(destination, holder)} - {(destination, owners[destination])}
    return len(operands) + len(sums)


def random_rows(case, width, seed):
    return torch.randn(case.vertices, width, generator=torch.Generator().manual_seed(seed))
