"""Outputs and gradients of a model, taken alike from PyG and from a grid."""

import torch

import dgcn
from dgcn.comm import LocalCommunicator
from dgcn.sharded import assembled
from tests.support.graphs import assert_matches


def alone():
    return dgcn.Grid(LocalCommunicator())


def randomised(model, seed=0):
    """Zero biases and unit scales would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter.device), alpha=0.1)
    return model


def probe(out, vertices):
    """A scalar that weighs each output by its vertex and column."""
    return (out * torch.sin(vertices[:, None] * 1.7 + torch.arange(out.shape[1]))).sum()


def observe(model, call, x, vertices):
    """`call(x)`'s output, the model's buffers, and the gradients of its probe."""
    model.zero_grad()
    out = call(x)
    if out.requires_grad:
        probe(out, vertices).backward()
    return {
        "vertices": assembled(vertices, asked=True),
        "out": assembled(out.detach(), asked=True),
        "x": assembled(x.grad, asked=True),
        "gradients": {
            name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
        },
        "buffers": {name: buffer.clone() for name, buffer in model.named_buffers()},
    }


def agreed(by_rank):
    """The list of observations on sharded tensors, which is the same on every rank."""
    for results in by_rank[1:]:
        torch.testing.assert_close(results, by_rank[0], rtol=0, atol=0)
    return by_rank[0]


def joined(by_rank):
    """From each rank's list of observations on a `LocalGraph`, the list that one process would have made."""

    def rows(parts, name):
        if parts[0][name] is None:
            return None
        order = torch.cat([part["vertices"] for part in parts]).argsort()
        return torch.cat([part[name] for part in parts])[order]

    return [
        {
            "out": rows(parts, "out"),
            "x": rows(parts, "x"),
            "gradients": {name: sum(part["gradients"][name] for part in parts) for name in parts[0]["gradients"]},
            "buffers": parts[-1]["buffers"],
        }
        for parts in zip(*by_rank, strict=True)
    ]


def assert_same(actual, expected, what, tolerance=2e-5):
    assert_matches(actual["out"], expected["out"], f"{what}: output", tolerance)
    assert (actual["x"] is None) == (expected["x"] is None), what
    if expected["x"] is not None:
        assert_matches(actual["x"], expected["x"], f"{what}: gradient of x", tolerance)
    assert actual["gradients"].keys() == expected["gradients"].keys(), what
    # A bias before batch norm has a gradient of pure rounding error, so all share the largest one's scale.
    scale = max((gradient.abs().max().item() for gradient in expected["gradients"].values()), default=0)
    for name, gradient in expected["gradients"].items():
        found = actual["gradients"][name]
        assert found.shape == gradient.shape and (found - gradient).abs().max() <= tolerance * scale, f"{what}: {name}"
    assert actual["buffers"].keys() == expected["buffers"].keys(), what
    for name, buffer in expected["buffers"].items():
        assert_matches(actual["buffers"][name], buffer, f"{what}: {name}", tolerance)
