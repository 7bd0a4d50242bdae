"""What only the native kernel has: loading, the pool, and checks that keep bad indices out of C++."""

import ctypes
import gc
import importlib.util
import mmap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dgcn.errors import UsageError
from dgcn.kernels import Block, Epilogue, Scales, factory, make_kernel, native_library
from dgcn.kernels.native_kernel import LayoutProduct, NativeKernel
from tests.kernels.cases import Cases, assert_close, exact
from tests.kernels.conftest import kernel_named

MIB = 1 << 20


@pytest.fixture
def fresh():
    return NativeKernel(kernel_named("native/portable").context.library)


def test_auto_takes_the_fastest_instruction_set_unless_told_otherwise(fresh, monkeypatch):
    monkeypatch.delenv("DGCN_ISA", raising=False)
    fastest = native_library.supported_instruction_sets(fresh.context.library)[0]
    assert native_library.INSTRUCTION_SETS[fastest] in make_kernel().description
    monkeypatch.setenv("DGCN_ISA", "portable")
    assert make_kernel().description.startswith("native (portable")
    monkeypatch.setenv("DGCN_ISA", "mmx")
    with pytest.raises(UsageError, match=r"'mmx'; choose one of .*portable"):
        make_kernel()


@pytest.mark.parametrize(("contents", "cause"), [(None, "not built"), (b"no library", "does not load")])
def test_auto_falls_back_to_torch_and_says_why(monkeypatch, tmp_path, contents, cause):
    path = tmp_path / "_native.so"
    path.write_bytes(contents or b"")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: contents and SimpleNamespace(origin=str(path)))
    monkeypatch.setattr(factory, "load_library", native_library.load_library.__wrapped__)
    kernel = make_kernel()
    assert kernel.name == "torch" and "slower" in kernel.description and cause in kernel.description
    with pytest.raises(UsageError, match=cause):
        make_kernel("native")


def test_a_stale_build_is_refused(fresh, monkeypatch):
    monkeypatch.setattr(native_library, "_INTERFACE_VERSION", -1)
    with pytest.raises(native_library.NativeUnavailableError, match="other sources"):
        native_library.load_library.__wrapped__()


def test_impossible_choices_are_refused():
    with pytest.raises(UsageError, match="unknown kernel 'fast'"):
        make_kernel("fast")
    with pytest.raises(UsageError, match="runs on the CPU"):
        make_kernel("native", "cuda")


def test_a_buffer_is_reused_only_after_its_last_view_dies(fresh):
    first = fresh.empty(1024, 256)
    address, view = first.data_ptr(), first[3:].detach()
    del first
    other = fresh.empty(1024, 256)
    assert other.data_ptr() != address
    del view
    assert fresh.empty(1000, 256).data_ptr() == address


def test_a_buffer_grows_for_a_slightly_larger_matrix(fresh):
    address = fresh.empty(1024, 256).data_ptr()
    assert fresh.empty(1280, 256).fill_(1).data_ptr() == address
    assert fresh.context.held_bytes == 1.25 * MIB


def test_the_pool_stays_bounded_and_gives_idle_memory_back(fresh):
    for mebibytes in range(10, 200, 7):
        fresh.empty(mebibytes, MIB, torch.uint8)
        assert fresh.context.held_bytes <= (1.25 * (mebibytes + 1) + 64) * MIB
    for _ in range(1100):
        fresh.empty(1, MIB, torch.uint8)
    assert fresh.context.held_bytes == MIB


def test_a_matrix_outlives_its_kernel(fresh):
    matrix = NativeKernel(fresh.context.library).empty(1024, 256).fill_(3)
    gc.collect(0)
    assert matrix.sum() == 3 * 1024 * 256


def test_an_impossible_size_is_a_memory_error(fresh):
    with pytest.raises(MemoryError, match="matrix"):
        fresh.empty(1 << 40, 1 << 18)


def test_python_threads_may_share_a_kernel(fresh):
    cases = Cases(0)
    xs, weight = [cases.floats(700, 64) for _ in range(24)], cases.floats(64, 64)
    with ThreadPoolExecutor(4) as pool:
        for x, out in zip(xs, pool.map(lambda x: fresh.linear(x, weight), xs), strict=True):
            assert_close(out, exact(x) @ exact(weight).t())


def test_other_types_and_layouts_give_the_twins_result(fresh):
    cases = Cases(0)
    x, weight = cases.floats(9, 30).t(), cases.floats(4, 9)
    assert_close(fresh.linear(x, weight), exact(x) @ exact(weight).t())
    assert_close(fresh.column_sum(x[:1].expand(5, 9)), 5 * exact(x[0]))
    assert_close(fresh.take_rows(x.contiguous(), torch.tensor([4, 0, 2]).int()[::2], None), exact(x)[[4, 2]])
    out = cases.floats(9, 1).t().double()
    fresh.prepare(Block(torch.tensor([0, 2]), torch.tensor([1, 5]), None, 30)).multiply(x, out)
    assert_close(out, exact(x[1:2] + x[5:6]))


@pytest.mark.parametrize(
    ("offsets", "columns"),
    [([0, 1, 2], [0, 3]), ([0, 1, 2], [-1, 0]), ([0, 3, 2], [0, 1]), ([0, 1, 5], [0, 1]), ([-1, 1, 2], [0, 1])],
)
def test_a_damaged_block_is_refused(fresh, offsets, columns):
    block = Block(torch.tensor(offsets), torch.tensor(columns).int(), None, 3)
    for operation in (
        lambda: LayoutProduct(fresh.context, block, None, None),
        lambda: fresh.wrap(block).multiply(torch.ones(3, 2), torch.ones(2, 2)),
        lambda: fresh.transpose(block),
        lambda: fresh.used_columns(block, None),
        lambda: fresh.select(block, None, torch.zeros(3).int(), 1),
    ):
        with pytest.raises(UsageError, match="sparse block"):
            operation()


def test_indices_and_sizes_out_of_range_are_refused(fresh):
    x, far = torch.ones(3, 2), torch.tensor([0, 3, 1])
    block = Block(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 2]).int(), None, 3)
    diagonal = Scales(diagonal=torch.ones(3), diagonal_rows=far)
    for cause, operation in (
        ("index", lambda: fresh.take_rows(x, far, None)),
        ("index", lambda: fresh.add_rows(x.clone(), -far, x, None)),
        ("index", lambda: fresh.select(block, far, None, 3)),
        ("index", lambda: fresh.select(block, None, far.int(), 3)),
        ("index", lambda: fresh.wrap(block).multiply(x, x.clone(), diagonal)),
        ("index", lambda: LayoutProduct(fresh.context, block, None, None).multiply(x, x.clone(), diagonal)),
        ("label", lambda: fresh.cross_entropy(x, far, 1.0)),
        ("left scale", lambda: fresh.wrap(block).multiply(x, x.clone(), Scales(torch.ones(2)))),
        ("bias", lambda: fresh.linear(x, x, Epilogue(torch.ones(2)))),
        ("ReLU mask", lambda: fresh.linear(x, x, Epilogue(relu_mask=x))),
        ("weight", lambda: fresh.linear(x, x.t())),
        ("gradient", lambda: fresh.weight_gradient(x[:2], x)),
        ("result", lambda: fresh.activate(x, x[:2], Epilogue(relu=True))),
    ):
        with pytest.raises(UsageError, match=cause):
            operation()


def test_short_bfloat16_rows_are_read_up_to_the_end_of_memory_and_no_further(native):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = torch.frombuffer(memory, dtype=torch.bfloat16)[: mmap.PAGESIZE // 2].copy_(
        Cases(0).floats(mmap.PAGESIZE // 2)
    )
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    for width in range(1, 34):
        for x in (page[-5 * width :].view(5, width), page[: 5 * width].view(5, width)):
            assert native.take_rows(x, None, None, torch.empty(5, width)).equal(x.float())


def test_offsets_past_31_bits(fresh, tmp_path):
    far = 2**31 + 5
    columns = np.memmap(tmp_path / "holes", np.int32, "w+", shape=far + 3)
    columns[far:] = 2, 0, 3
    block = Block(torch.tensor([0, far, far + 3]), torch.from_numpy(columns), None, 4)
    last = torch.tensor([1])
    assert fresh.select(block, last, torch.tensor([-1, 0, 1, 2]).int(), 3).columns.tolist() == [1, 2]
    assert fresh.used_columns(block, last).tolist() == [True, False, True, True]
    out = torch.empty(1, 1)
    fresh.wrap(Block(block.offsets[1:], block.columns, None, 4)).multiply(torch.tensor([[1.0], [2], [4], [8]]), out)
    assert out.item() == 13
    (tmp_path / "holes").unlink()
