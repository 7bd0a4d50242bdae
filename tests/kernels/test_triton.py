"""What the common tests do not reach in the Triton kernel: its tiles, the GPU's block sizes, and huge offsets."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from dgcn.kernels import Block, Epilogue, Scales
from dgcn.kernels.blocks import offsets_of
from dgcn.kernels.triton import layout
from dgcn.kernels.triton.kernel import TritonKernel
from dgcn.kernels.triton.tuning import INTERPRETER_TUNING, Tuning
from tests.kernels.cases import Cases, assert_close, check_product, dense, exact, to_scipy


def block_of(matrix, weighted):
    places = matrix.nonzero()
    values = matrix[places[:, 0], places[:, 1]] if weighted else None
    return Block(offsets_of((matrix != 0).sum(1)), places[:, 1].int(), values, matrix.shape[1])


def matrix_of(laid, shape):
    """Reads a layout as its docstrings describe it."""
    matrix = torch.zeros(shape[0] + 128, shape[1] + 128, dtype=torch.float64)
    values = torch.ones(len(laid.columns)) if laid.values is None else laid.values
    for owners, runs in (
        (range(shape[0]), laid.rows),
        (torch.repeat_interleave(laid.piece_offsets.diff()), laid.pieces),
    ):
        for row, start, length in zip(owners, runs.starts, runs.lengths, strict=True):
            matrix[row].index_add_(0, laid.columns[start : start + length], values[start : start + length].double())
    if tiles := laid.tiles:
        cells, height = tiles.cells, tiles.cells.shape[1]
        if cells.dtype == torch.uint8:
            cells = torch.cat([cells >> bit & 1 for bit in range(tiles.width // 16)], 2)
        stripes = torch.repeat_interleave(tiles.run_offsets.diff()).repeat_interleave(tiles.runs.lengths)
        for stripe, column, cell in zip(stripes, tiles.columns, cells, strict=True):
            matrix[stripe * height : (stripe + 1) * height, column : column + tiles.width] += cell
    return matrix[: shape[0], : shape[1]]


def test_a_layout_holds_every_entry_once(monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK_ENTRIES", 100)
    for seed in range(60):
        cases = Cases(seed)
        shape, density = (cases.choice(1, 8, 33, 70), cases.choice(1, 32, 150)), cases.choice(0.01, 0.2)
        block = cases.block(*shape, cases.choice(1, 4, 30), cases.choice(False, True))
        tuning = Tuning(tile_rows=8, tile_columns=32, tile_density=density, longest_stripe=2, longest_row=3)
        laid = layout.ordered(block, *(cases.maybe(cases.integers(0, 3, n).int()) for n in shape), tuning)
        expected = dense(block)[laid.row_order][:, laid.column_order] if block.num_entries else dense(block)
        assert_close(matrix_of(laid, shape), expected)


def test_random_tilings_match_dense_algebra(triton_kernel):
    reached = set()
    for seed in range(8):
        cases, weighted = Cases(seed, triton_kernel.device), seed % 2 == 1
        tuning = replace(
            Tuning() if triton_kernel.device.type == "cuda" else INTERPRETER_TUNING,
            tile_rows=cases.choice(64, 128),
            tile_columns=cases.choice(32, 64, 128),
            weighted_tile_density=1 / 32,
            longest_stripe=cases.choice(1, 2, 128),
            longest_row=8,
        )
        rows, columns = cases.choice(50, 130), cases.choice(70, 200)
        block = cases.block(rows, columns, 25, weighted)
        keys = (cases.maybe(cases.integers(0, 3, count).int()) for count in (rows, columns))
        product = TritonKernel(triton_kernel.device, tuning).prepare(block, *keys)
        check_product(product, dense(block).numpy(), cases, cases.choice(1, 5, 16, 41, 43, 100))
        tiles = product.layout.tiles
        if tiles is not None and len(product.layout.pieces) and len(tiles.runs) >= len(tiles.run_offsets):
            reached.add(weighted)
    assert reached == {False, True}, "no case had tiles in several runs, and long rows too"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpus_own_block_sizes(triton_kernel, dtype):
    kernel, cases = TritonKernel(triton_kernel.device, Tuning()), Cases(0, triton_kernel.device)
    tolerance = 1e-6 if dtype == torch.float32 else 1e-2
    matrix = torch.zeros(24, 400, device=kernel.device)
    matrix[:, :30], matrix[3] = 1, 1
    x, out = cases.floats(400, 41).to(dtype), kernel.empty(24, 41, dtype)
    for product in (kernel.prepare(block := block_of(matrix, False)), kernel.wrap(block)):
        product.multiply(x, out.zero_())
        assert_close(out, exact(matrix) @ exact(x), tolerance)
    weight = cases.floats(70, 41)
    out = kernel.linear(x, weight, Epilogue(relu=True))
    assert_close(out, (exact(x) @ exact(weight).t()).relu(), tolerance)
    assert_close(kernel.weight_gradient(out, x), exact(out).t() @ exact(x), 1e-6)


def test_a_product_wider_than_one_span(triton_kernel):
    cases = Cases(5, triton_kernel.device)
    block = cases.block(20, 30, 10, False)
    check_product(triton_kernel.prepare(block), to_scipy(block), cases, 270)


@pytest.mark.parametrize("weighted", [False, True])
def test_tiles_lose_no_bit_of_either_factor(triton_kernel, weighted):
    """One row of the operand is 1 or any float32, and the others are 0."""
    cases = Cases(0, triton_kernel.device)
    matrix = cases.floats(128, 64) if weighted else torch.ones(128, 64, device=cases.device)
    x, out = torch.zeros(64, 20, device=cases.device), triton_kernel.empty(128, 20)
    x[9] = 1 if weighted else cases.floats(20) * torch.logspace(-25, 37, 20, device=cases.device)
    product = triton_kernel.prepare(block_of(matrix, weighted))
    product.multiply(x, out)
    assert len(product.layout.columns) == 0 and torch.equal(out, matrix[:, 9:10] * x[9])


@pytest.mark.parametrize("weighted", [False, True])
def test_tiles_give_infinity_and_nan_only_to_neighbours(triton_kernel, weighted):
    cases = Cases(0, triton_kernel.device)
    matrix = (cases.floats(100, 50) > 0) * (cases.floats(100, 50).abs().clamp(max=1) if weighted else 1.0)
    x, out = cases.floats(50, 6), triton_kernel.empty(100, 6)
    x[3, 0], x[4, 1], x[5, 2], x[6, 3] = torch.inf, -torch.inf, torch.nan, 3e38
    product = triton_kernel.prepare(block_of(matrix, weighted))
    product.multiply(x, out)
    assert len(product.layout.columns) == 0
    expected = torch.from_numpy(to_scipy(block_of(matrix, weighted)) @ exact(x).numpy())
    torch.testing.assert_close(exact(out), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def vast(count, device, file):
    """On the CPU a sparse file, of which only the touched pages take room."""
    if device.type == "cuda":
        return torch.empty(count, dtype=torch.int32, device=device)
    return torch.from_numpy(np.memmap(file, np.int32, "w+", shape=count))


def test_entries_and_elements_past_2_to_the_31(triton_kernel, tmp_path):
    kernel, device, far, width = triton_kernel, triton_kernel.device, 2**31 + 5, 20
    memory, cases = vast(far + 1000, device, tmp_path / "vast"), Cases(0, device)
    x, out, mask = (memory.view(torch.float32).as_strided((3, width), (2**30, 1), at) for at in (400, 500, 600))
    x.copy_(cases.floats(3, width))
    mask.copy_(cases.floats(3, width))
    memory[far : far + 300] = cases.integers(0, 3, 300)
    offsets = torch.tensor([0, 2, 2, 300], device=device)
    matrix, ones = dense(Block(offsets, memory[far : far + 300], None, 3)), torch.ones(3, device=device)
    kernel.wrap(Block(offsets + far, memory, None, 3)).multiply(x, out, Scales(diagonal=ones), Epilogue(relu_mask=mask))
    assert_close(out, (matrix @ exact(x) + exact(x)) * (exact(mask) > 0))
    assert_close(kernel.linear(x, weight := cases.floats(width, width), out=out), exact(x) @ exact(weight).t())
    assert_close(kernel.weight_gradient(out, x), exact(out).t() @ exact(x))
    index, key, near = torch.tensor([2, 0, 1], device=device), torch.tensor(1), x.contiguous()
    assert torch.equal(kernel.take_rows(x, index, None, out), near[index])
    assert_close(kernel.cross_entropy(x, index, 1.0)[1], exact(kernel.cross_entropy(near, index, 1.0)[1]))
    assert torch.equal(packed := kernel.quantise_rows(x, 8, key), kernel.quantise_rows(near, 8, key))
    assert torch.equal(kernel.dequantise_rows(packed, width, 8, out), kernel.dequantise_rows(packed, width, 8))


def test_a_loss_over_more_classes_than_one_program_holds(triton_kernel, twin):
    cases = Cases(0, triton_kernel.device)
    kernel, logits, labels = TritonKernel(cases.device, Tuning()), cases.floats(3, 2500), cases.integers(0, 2500, 3)
    results = kernel.cross_entropy(logits, labels, 0.5), twin.cross_entropy(logits.cpu(), labels.cpu(), 0.5)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, exact(expected))
    packed = kernel.quantise_rows(logits, 4, torch.tensor(1))
    assert torch.equal(packed.cpu(), twin.quantise_rows(logits.cpu(), 4, torch.tensor(1)))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("weighted", [False, True])
def test_the_tensor_cores_truncation_does_not_build_up_along_long_rows(weighted):
    """All terms are positive, so every truncation errs the same way."""
    kernel, cases = TritonKernel(torch.device("cuda")), Cases(0, "cuda")
    matrix, x = (cases.floats(256, 30000).abs() + 0.01) ** weighted, cases.floats(30000, 41).abs()
    product, outs = kernel.prepare(block_of(matrix, weighted)), kernel.empty(512, 41).view(2, 256, 41)
    for out in outs:
        product.multiply(x, out)
    expected = exact(matrix) @ exact(x)
    assert torch.equal(*outs)
    for result in (outs[0], kernel.linear(matrix, x.t()), kernel.weight_gradient(matrix.t().contiguous(), x)):
        assert_close(result, expected)
