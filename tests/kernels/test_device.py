"""The kernels as a GPU needs them: no value read by the host in a step, and 32-bit indices."""

import pytest
import torch

from dgcn.kernels import Epilogue, Scales, make_kernel
from dgcn.kernels.torch_products import TorchProduct
from tests.kernels.cases import Cases
from tests.kernels.conftest import kernel_named

ROWS, WIDTH = 12, 10


def step_of(kernel, product, dtype):
    """Every operation of a training step. Its operands are on the device before it runs."""
    cases = Cases(0, kernel.device)
    x, weight = cases.floats(ROWS, WIDTH).to(dtype), cases.floats(WIDTH, WIDTH)
    scale, index = cases.floats(ROWS), torch.arange(ROWS, device=kernel.device)
    scales, epilogue = Scales(scale, scale, scale, index), Epilogue(weight[0], True, cases.mask(ROWS), x)

    def step():
        out = kernel.linear(x, weight, epilogue)
        product.multiply(x, out, scales, epilogue, add=True)
        packed = kernel.quantise_rows(kernel.take_rows(out, index, scale), 4, epilogue.dropout.key)
        kernel.add_rows(out, index, kernel.dequantise_rows(packed, WIDTH, 4), scale)
        kernel.activate(out, out, epilogue)
        loss, gradient = kernel.cross_entropy(out, index % WIDTH, 0.5)
        kernel.activate(gradient, gradient, epilogue.backward(out))
        return loss, *kernel.linear_gradients(gradient, x)

    return step


class ShapeOnlyProduct(TorchProduct):
    def _times(self, x):
        assert x.dtype == torch.float32
        return torch.empty_like(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_runs_on_tensors_that_have_no_values(dtype):
    product = ShapeOnlyProduct(Cases(0).block(ROWS, ROWS, 3, True))
    results = step_of(make_kernel("torch", "meta"), product, dtype)()
    assert [(result.is_meta, result.dtype) for result in results] == [(True, torch.float32)] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_step_on_cuda_does_not_synchronise(name, dtype):
    kernel = kernel_named(f"{name}/cuda")
    step = step_of(kernel, kernel.prepare(Cases(0, kernel.device).block(ROWS, ROWS, 3, True)), dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.is_cuda and result.isfinite().all() for result in results)


def test_indices_have_32_bits(twin):
    matrix = twin.prepare(Cases(0).block(ROWS, ROWS, 3, False))._matrix
    assert matrix.crow_indices().dtype == matrix.col_indices().dtype == torch.int32
