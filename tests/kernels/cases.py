"""Seeded operands, and the results that dense float64 algebra gives for them."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_matrix

from dgcn.kernels import Block, DropoutMask, Epilogue, Scales
from dgcn.kernels.noise import counter_noise

WIDTHS = (1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 41, 48, 64, 65, 100, 128, 130)
TYPES = (torch.float32, torch.bfloat16)
GUARD = 776.0


class Cases:
    def __init__(self, seed, device="cpu"):
        self.rng, self.device = np.random.default_rng(seed), device

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def maybe(self, value):
        return self.choice(value, None)

    def floats(self, *shape):
        return torch.from_numpy(self.rng.standard_normal(shape, dtype=np.float32)).to(self.device)

    def integers(self, low, high, count):
        return torch.from_numpy(self.rng.integers(low, high, count)).to(self.device)

    def matrix(self, rows, width, density=1.0, dtype=torch.float32):
        """Contiguous, or a span of a wider matrix whose other columns hold GUARD."""
        values = self.floats(rows, width)
        if density < 1:
            values *= torch.from_numpy(self.rng.random((rows, width)) < density).to(self.device)
        left, right = self.choice((0, 0), (3, 2))
        whole = torch.full((rows, left + width + right), GUARD, dtype=dtype, device=self.device)
        return whole[:, left : left + width].copy_(values)

    def block(self, rows, columns, degree, weighted):
        """Skewed row lengths, with empty rows, repeats, and columns in no order."""
        lengths = (self.rng.lognormal(-0.5, 1, rows) * degree).astype(np.int64) * (columns > 0)
        lengths[self.rng.random(rows) < 0.15] = 0
        indices = (self.rng.random(lengths.sum()) ** 2 * columns).astype(np.int32)
        values = self.floats(len(indices)) if weighted else None
        offsets = torch.from_numpy(np.append(0, lengths.cumsum()))
        return Block(offsets, torch.from_numpy(indices), values, columns).to(self.device)

    def mask(self, rows):
        key = torch.tensor(self.rng.integers(2**63), device=self.device)
        return DropoutMask(self.choice(0.1, 0.5), key, self.integers(0, 2**40, rows), self.choice(0, 5))

    def epilogue(self, rows, width):
        bias, relu, dropout = self.maybe(self.floats(width)), self.choice(False, True), self.maybe(self.mask(rows))
        mask, addend = (self.maybe(self.matrix(rows, width, 0.8, self.choice(*TYPES))) for _ in range(2))
        return Epilogue(bias, relu, dropout, mask, 2.0, addend)


def sample(kernel, cases):
    """All of them, or a sixth for a kernel that would compile each one."""
    return cases[1::6] if (kernel.name, kernel.device.type) == ("triton", "cuda") else cases


def exact(x):
    return x.detach().cpu().double()


def to_scipy(block):
    block = block.to("cpu")
    values = np.ones(block.num_entries) if block.values is None else block.values.double().numpy()
    arrays = values, block.columns.numpy(), block.offsets.numpy()
    return csr_matrix(arrays, (block.num_rows, block.num_columns), copy=True)


def dense(block):
    return torch.from_numpy(to_scipy(block).toarray())


def finished(total, epilogue):
    if epilogue.relu_mask is not None:
        total = total * (exact(epilogue.relu_mask) > 0) * epilogue.relu_mask_scale
    for term in (epilogue.bias, epilogue.addend):
        total = total if term is None else total + exact(term)
    if epilogue.relu:
        total = total.relu()
    if (mask := epilogue.dropout) is not None:
        noise = counter_noise(int(mask.key), mask.vertices.cpu(), mask.first_feature, total.shape[1])
        total = total * (noise >= round(mask.rate * 2**24)) / (1 - mask.rate)
    return total


def mask_on_cpu(mask):
    return replace(mask, key=mask.key.cpu(), vertices=mask.vertices.cpu())


def tolerance_for(*matrices):
    """A bfloat16 result is rounded once. So may be an operand, after scaling, or a weight."""
    return 1e-5 if all(x.dtype == torch.float32 for x in matrices) else 2**-6


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    if expected.numel():
        assert (exact(actual) - expected).abs().max() <= tolerance * max(expected.abs().max(), 1e-3)


def assert_guards_intact(x):
    if x.stride(0) > x.shape[1] and x._base is not None:
        assert (x._base[:, :3] == GUARD).all() and (x._base[:, -2:] == GUARD).all()


def random_scales(cases, rows, columns):
    right, left, diagonal = (cases.maybe(cases.floats(count)) for count in (columns, rows, rows))
    named = diagonal is not None and (rows > columns or cases.choice(False, True))
    return Scales(left, right, diagonal, cases.integers(-1, columns, rows) if named else None)


def expected_product(matrix, x, scales):
    x = exact(x)
    total = torch.as_tensor(matrix @ (x if scales.right is None else x * exact(scales.right)[:, None]).numpy())
    if scales.left is not None:
        total *= exact(scales.left)[:, None]
    if scales.diagonal is not None:
        own = torch.arange(len(total)) if scales.diagonal_rows is None else scales.diagonal_rows.cpu()
        total[own >= 0] += exact(scales.diagonal)[own >= 0, None] * x[own[own >= 0]]
    return total


def check_product(product, matrix, cases, width, types=(torch.float32, torch.float32), **fixed):
    rows, columns = matrix.shape
    x, out = cases.matrix(columns, width, dtype=types[0]), cases.matrix(rows, width, dtype=types[1])
    scales, epilogue = replace(random_scales(cases, rows, columns), **fixed), cases.epilogue(rows, width)
    accumulate = cases.choice(False, True)
    expected = finished(expected_product(matrix, x, scales) + accumulate * exact(out), epilogue)
    if not accumulate:
        out.fill_(torch.nan)
    product.multiply(x, out, scales, epilogue, add=accumulate)
    assert_close(out, expected, tolerance_for(x, out))
    assert_guards_intact(out)
