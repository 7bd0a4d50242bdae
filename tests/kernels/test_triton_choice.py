"""Choosing the Triton kernel: the start-up check, the ways out, a whole run, and the code that a GPU would get."""

import copy

import pytest
import torch

pytest.importorskip("triton")

import triton

from dgcn.errors import UsageError
from dgcn.kernels import make_kernel
from dgcn.kernels.self_check import first_difference, results
from dgcn.kernels.torch_kernel import TorchKernel
from dgcn.kernels.torch_neighbours import TorchNeighbours
from dgcn.kernels.triton import layout
from dgcn.kernels.triton.launcher import Launcher
from dgcn.kernels.triton.tuning import Tuning
from dgcn.train.config import parse_config
from dgcn.train.job import train
from scripts.compile_kernels import Variant
from tests.support.commands import read_losses, run_module
from tests.support.graphs import Case
from tests.support.ranks import REPOSITORY

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_passes_its_check(triton_kernel, dtype, caplog):
    state = torch.get_rng_state()
    assert make_kernel("triton", triton_kernel.device, dtype).name == "triton", caplog.text
    assert not caplog.text and torch.equal(state, torch.get_rng_state())


def test_the_checks_blocks_have_tiles_long_rows_and_short_ones():
    layouts = []

    class Spy(TorchKernel):
        def prepare(self, block):
            layouts.append(layout.ordered(block, None, None, Tuning()))
            return super().prepare(block)

    list(results(Spy(torch.device("cpu")), torch.float32))
    assert [each.values is None for each in layouts] == [True, False]
    assert all(each.tiles and len(each.pieces) and each.rows.lengths.any() for each in layouts)


@pytest.mark.parametrize(
    ("method", "spoil", "words"),
    [
        ("linear", lambda out: (out.view(torch.int32) & -0x2000).view(torch.float32), "dense product"),  # as tf32
        ("weight_gradient", lambda out: out.index_fill(0, torch.tensor(5), torch.nan), "weight gradient"),
        ("quantise_rows", lambda out: out ^ 1, "quantiser"),
    ],
)
def test_the_check_notices_a_difference(method, spoil, words):
    kernel = TorchKernel(torch.device("cpu"))
    assert first_difference(kernel, torch.float32) is None
    right = getattr(kernel, method)
    setattr(kernel, method, lambda *arguments: spoil(right(*arguments)))
    assert words in first_difference(kernel, torch.float32)


def fail_to_compile(*_, **__):
    raise triton.CompilationError("source", None, "wrapper") from RuntimeError("line 1\nptxas is too old")


@pytest.mark.parametrize(
    ("launch", "words"), [(fail_to_compile, "RuntimeError: ptxas is too old"), (lambda *_, **__: None, "differs")]
)
def test_a_faulty_kernel_gives_way_to_torch_with_a_warning(monkeypatch, caplog, launch, words):
    monkeypatch.setattr(Launcher, "__call__", launch)
    kernel = make_kernel("triton", DEVICE)
    assert kernel.name == "torch" and words in kernel.description
    assert [record.levelname for record in caplog.records] == ["WARNING"] and words in caplog.text


def test_attention_is_checked_at_its_first_use_and_gives_way_alone(monkeypatch, caplog):
    sound = make_kernel("triton", DEVICE)
    faulty = copy.copy(sound)
    assert type(sound.on_neighbours) is not TorchNeighbours and not caplog.text
    monkeypatch.setattr(Launcher, "__call__", fail_to_compile)
    assert type(faulty.on_neighbours) is TorchNeighbours and "not used for attention" in caplog.text


def test_an_old_gpu_gets_torch(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert make_kernel("triton", "cuda").name == "torch"
    assert "this GPU has 7.5" in caplog.text


def test_running_out_of_memory_is_not_blamed_on_the_kernel(monkeypatch):
    def launch(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Launcher, "__call__", launch)
    with pytest.raises(torch.OutOfMemoryError):
        make_kernel("triton", DEVICE)


def test_triton_is_taken_only_by_name_and_on_a_cpu_only_for_tests(monkeypatch):
    assert make_kernel("auto", "cuda").name == "torch"
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UsageError, match="TRITON_INTERPRET=1"):
        make_kernel("triton", "cpu")


def kernel_of_a_run(world, argv):
    return train(world, parse_config(argv)).summary["kernel"]


@pytest.mark.skipif(DEVICE == "cuda", reason="a process either compiles Triton or interprets it")
def test_a_run_with_dropout_on_a_grid_gives_the_native_kernels_curve(ranks, tmp_path):
    torch.save(Case(vertices=80, edges=250, classes=5).build().as_pyg(), graph := tmp_path / "graph.pt")
    flags = "--grid 2x2 --hidden 8 --dropout 0.5 --lr 0.1 --epochs 4 --eval-every 0 --quiet"
    for name in ("native", "triton"):
        argv = [*flags.split(), "--graph", str(graph), "--kernel", name, "--out", str(tmp_path / name)]
        assert ranks.run(4, kernel_of_a_run, argv) == [name] * 4
    assert read_losses(tmp_path / "triton") == pytest.approx(read_losses(tmp_path / "native"), abs=1e-4)


def test_the_inspection_of_machine_code_notices_each_fault():
    code = "/*0010*/ LDG.E.128 R4;\n/*0020*/ LDG.E R4;\n/*0030*/ @P0 BRA 0x20;\n/*0040*/ REDG.E.ADD.F32 R4;"
    assert len(list(Variant("_sum_rows", "", 64, 8, 2**17, code, "").faults())) == 4
    assert len(list(Variant("_sum_rows", "", 64, 0, 0, code.replace("0x20", "0x10"), "").faults())) == 1
    assert list(Variant("_multiply", "", 64, 0, 0, "FFMA R4;", "").faults()) == ["does not use the tensor cores"]


def test_every_function_compiles_to_sound_code_for_ampere_and_hopper():
    done = run_module("scripts.compile_kernels", "--quick", cwd=REPOSITORY, deadline=500)
    assert done.returncode == 0, done.stdout + done.stderr
    for target in ("sm_80", "sm_90"):
        assert all(f"| {target} | {name} |" in done.stdout for name in ("_sum_rows", "_multiply", "_linear", "_attend"))
