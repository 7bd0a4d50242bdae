"""What holds for every preset."""

import math
import os
import tempfile
from contextlib import contextmanager

import pytest
import torch

from dgcn.reducers import make_reducer
from dgcn.reducers.presets import PRESETS
from scripts.bench import network
from tests.reducers.support import (
    CORRECTED,
    ERROR_FEEDBACK,
    NAMES,
    SHAPES,
    SPECS,
    assert_close,
    assert_replicas_agree,
    assert_same_bits,
    case,
    exact_sum,
    gaussian,
    gradients,
    memory,
    on_ranks,
    reduce_one,
    summed,
    total_over_ranks,
)
from tests.support.commands import run_module

LOSSLESS = [
    "dense",
    "dense-gather",
    "topk:k=9999",
    "topk-ratio:ratio=1",
    "topk-flat:k=9999",
    "topk-flat-ratio:ratio=1",
    "topk-ring:k=none",
    "topk-ring:k=512",
    "powersgd:rank=99",
    "qsgd:bits=23",
    "qsgd-elias:bits=23",
    "qsgd-trunc:bits=23",
    "randk-maxnorm:k=9999,bits=23",
    "sketch:k=9999,p2=1,columns=50",
    "true-topk:k=9999",
    "local-topk:k=9999",
    "pkk:k=9999",
    "randk:k=9999",
    "signum:flush",
]
OTHER_VALUES = {
    "bits": None,
    "k": 7,
    "min_k": 90,
    "ratio": 0.1,
    "rescale": True,
    "block": 32,
    "rank": 2,
    "warm_start": False,
    "momentum": 0.5,
    "compress_biases": True,
    "min_numel": 300,
    "accumulate_error": False,
    "flush": True,
    "aggregate": False,
    "half": True,
    "rows": 2,
    "columns": 9,
    "p1": 1,
    "p2": 1,
    "blocks": 3,
}


@contextmanager
def spy_on(world):
    """Counts what reaches the transport, at the sizes of the tensors that it is handed."""
    sent = []
    reduce, exchange = world._all_reduce, world._all_to_all

    def all_reduce(tensor, reduction):
        sent.append(2 * (world.size - 1) * tensor.numel() * tensor.element_size() // world.size)
        return reduce(tensor, reduction)

    def all_to_all(output, source, output_rows, source_rows):
        sent.append(sum(part.numel() for peer, part in enumerate(source.split(source_rows)) if peer != world.rank))
        return exchange(output, source, output_rows, source_rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(world, "_all_reduce", all_reduce)
        patch.setattr(world, "_all_to_all", all_to_all)
        yield sent


@contextmanager
def uninitialised_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@on_ranks(mpi=True)
def test_replicas_agree_and_nothing_else_changes(world):
    shapes = {**SHAPES, "scalar": (), "empty": (0, 3), "column": (3, 1)}
    random_state, outputs = torch.get_rng_state(), {}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch, uninitialised_memory_is_nan():
        patch.chdir(folder)
        for name in NAMES:
            reducer = make_reducer(SPECS[name], world)
            for step in range(2):
                with case(name, step), spy_on(world) as sent:
                    inputs = gradients(world.rank, step, shapes)
                    inputs["first.weight"] = inputs["first.weight"].T.contiguous().T
                    inputs = dict(reversed(inputs.items())) if world.rank % 2 else inputs
                    order, before = list(inputs), reducer.bytes_sent
                    sums = reducer.reduce(inputs)
                    assert list(inputs) == list(sums) == order
                    assert_same_bits(inputs, gradients(world.rank, step, shapes))
                    assert all(sums[key].shape == shapes[key] and sums[key].isfinite().all() for key in shapes)
                    assert not step or reducer.bytes_sent - before == sum(sent)  # the first also compares names
                    outputs |= {f"{name} {step} {key}": total for key, total in sums.items()}
        assert not os.listdir(folder)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_replicas_agree(world, outputs)


@on_ranks(mpi=True)
def test_lossless_settings_match_dense_and_divide_once(world):
    for spec in LOSSLESS:
        for average in (False, True):
            with case(spec, average):
                sums = make_reducer(spec, world, average=average).reduce(gradients(world.rank))
                assert_close(sums, exact_sum(world, scale=1 / world.size if average else 1), 3e-5)
    assert reduce_one("dense-gather", world, torch.tensor([0.25])).item() == 0.25 * world.size


@on_ranks(mpi=True)
def test_zeros_stay_zero_and_non_finite_input_surfaces_and_spares_the_memory(world):
    zeros = {key: torch.zeros(shape) for key, shape in SHAPES.items()}
    for name in NAMES:
        reducer = make_reducer(SPECS[name] + "momentum=0.5" * (name in CORRECTED), world)
        with case(name):
            sums = reducer.reduce(zeros)
            assert name == "signum" or not any(total.any() for total in sums.values())
            sums = reducer.reduce(zeros if world.rank == 1 else gradients(world.rank))
            assert all(total.isfinite().all() for total in sums.values())
            assert any(total.any() for total in sums.values())
        before = {key: value for key, value in reducer.state_dict().items() if key != "reducer"}
        for bad in (math.nan, -math.inf):
            with case(name, bad):
                inputs = gradients(world.rank, 1)
                if world.rank == world.size - 1:
                    inputs["first.weight"][3, 4] = bad
                assert not all(total.isfinite().all() for total in reducer.reduce(inputs).values())
                assert_same_bits(
                    {key: value for key, value in reducer.state_dict().items() if key != "reducer"}, before
                )


@on_ranks()
def test_outputs_and_residuals_add_up_to_the_inputs(world):
    corrected = ["sketch:p2=2", "sketch:p2=1,p1=3", "true-topk", "local-topk", "local-topk:p2=1", "pkk", "randk"]
    corrected = [SPECS[name] + options for name, _, options in (spec.partition(":") for spec in corrected)]
    assert len(ERROR_FEEDBACK) == 8
    for spec in [*ERROR_FEEDBACK, "qsgd-trunc-ef:bits=2", "powersgd:rank=3", "topk-ring:k=3,block=8", *corrected]:
        with case(spec):
            reducer = make_reducer(spec, world)
            outputs = [reducer.reduce(gradients(world.rank, step, scale=1e-3)) for step in range(3)]
            residuals = {name: total_over_ranks(world, left) for name, left in sorted(memory(reducer).items())}
            assert residuals["first.weight"].any()
            expected = summed(exact_sum(world, step, scale=1e-3) for step in range(3))
            for name, total in summed(outputs).items():
                assert_close(total + residuals.get(name, 0), expected[name], 2e-8 if total.numel() < 20 else 5e-8)


@on_ranks()
def test_a_resumed_run_is_bitwise_identical(world):
    more = ["randk-maxnorm:k=400", "powersgd:rank=1,warm_start=off", "sketch:momentum=0.9,p2=0,k=6"]
    for spec in [*map(SPECS.get, NAMES[4:]), *more]:
        with case(spec):
            unbroken, resumed = make_reducer(spec, world, seed=3, warmup=1), make_reducer(spec, world, warmup=1)
            for step in range(2):
                unbroken.reduce(gradients(world.rank, step))
            state = unbroken.state_dict()
            expected = unbroken.reduce(gradients(world.rank, 2))
            resumed.load_state_dict(state)
            assert_same_bits(resumed.reduce(gradients(world.rank, 2)), expected)
            assert_same_bits(resumed.state_dict(), unbroken.state_dict())


@on_ranks()
def test_every_option_has_an_effect(world):
    def outputs(spec):
        reducer = make_reducer(spec, world)
        inputs = [gradients(world.rank, step) for step in range(2)]
        sums = [total.reshape(-1) for step in inputs for total in reducer.reduce(step).values()]
        return torch.cat([*sums, torch.tensor([float(reducer.bytes_sent)])])

    for preset in PRESETS[world.size - 1 :: 4] if world.size > 1 else PRESETS:
        usual = outputs(SPECS[preset.name])
        for option, default in preset.options().items():
            if option == "take_adam_decay":  # it needs an optimiser, as in test_defaults.py
                continue
            value = OTHER_VALUES[option] or ("3/5" if isinstance(default, tuple) else 3 if option == "bits" else False)
            with case(preset.name, option):
                changed = outputs(SPECS[preset.name].replace(f"{option}=1,", "") + f"{option}={value}")
                assert changed.isfinite().all()
                # One rank's own top k are the sum's top k, with or without a second round.
                same_anyway = option == "p2" and preset.name != "sketch" and world.size == 1
                assert torch.equal(changed, usual) == same_anyway


@on_ranks(2, 4)
def test_payloads_have_the_documented_sizes(world):
    """Bits per element of one rank's payload, with no floors, on the weights of a small GCN."""
    shapes, size = {"a": (16, 1433), "b": (7, 16)}, world.size
    lanes = {2: 64 / 6, 4: 12.8}[size]
    reduced = {
        **dict.fromkeys(["dense", "true-topk"], 32),
        **dict.fromkeys(["fp16", "bf16", "true-topk:k=9,half"], 16),
        **dict.fromkeys(["qsgd-maxnorm", "qsgd-maxnorm-packed", "qsgd-trunc", "qsgd-trunc-ef"], lanes),
        **dict.fromkeys(["nuqsgd-maxnorm", "nuqsgd-trunc", "nuqsgd-trunc-ef"], 12.8),
        **dict.fromkeys(["qsgd-twoscale", "qsgd-multiscale"], {2: 8, 4: 64 / 7}[size] + 8),
        "qsgd-maxnorm:bits=4": 8,
        "qsgd-maxnorm-packed:bits=1": {2: 64 / 21, 4: 64 / 15}[size],
        "randk-maxnorm": (lanes * 230 + 32) / 23040,
        "randk-twoscale": (({2: 8, 4: 64 / 7}[size] + 8) * 230 + 32) / 23040,
        "powersgd": 4 * 32 * (16 + 1433 + 7 + 16) / 23040,
        "sketch": 32 * (5 * 4 + 4) / 100,
        "randk": 0.32,
    }
    gathered = {
        **dict.fromkeys(["qsgd", "qsgd-split"], 9),
        **dict.fromkeys(["terngrad", "terngrad-split"], 2),
        **dict.fromkeys(["topk", "topk-ratio", "topk-flat", "topk-flat-ratio", "local-topk"], 0.64),
        "dense-gather": 32,
        "nuqsgd": 5,
        "signum": 1,
        "pkk": 1.28 + 0.32 * 2 / size,
    }
    at_most = {"qsgd-elias": 4, "qsgd-packed": 11.7, "topk-ring": 0.55}

    def bits(spec, copies):
        reducer = make_reducer(SPECS.get(spec, spec), world)
        reducer.reduce(gradients(world.rank, 0, shapes))
        return 8 * reducer.bytes_sent / 23040 / copies

    assert set(NAMES) <= {*reduced, *gathered, *at_most}
    for table, copies in ((reduced, 2 * (size - 1) / size), (gathered, size - 1)):
        for spec, expected in table.items():
            assert bits(spec, copies) == pytest.approx(expected, rel=0.025), spec
    for spec, most in at_most.items():
        assert bits(spec, size - 1 if spec != "topk-ring" else 1.5 * (size - 1)) < most, spec


@on_ranks(2)
def test_sums_keep_each_gradients_dtype(world):
    dtypes = {"half": torch.float16, "brain": torch.bfloat16, "double": torch.float64}
    inputs = {name: gaussian((8, 8)).to(dtype) for name, dtype in dtypes.items()}
    for name in NAMES:
        with case(name), torch.autocast("cpu"):
            sums = make_reducer(name, world).reduce(inputs)
            assert {key: total.dtype for key, total in sums.items()} == dtypes
    third = torch.tensor([1 / 3], dtype=torch.float64)
    assert reduce_one("dense", world, third).item() == reduce_one("dense-gather", world, third).item() == 2 / 3


@on_ranks(2)
def test_replicas_agree_when_their_thread_counts_differ(world):
    torch.set_num_threads(world.rank + 1)
    try:
        x = gaussian((301, 257), world.rank)
        specs = ("powersgd", "powersgd:rank=7", "qsgd", "nuqsgd", "sketch", "topk")
        assert_replicas_agree(world, {spec: reduce_one(spec, world, x) for spec in specs})
    finally:
        torch.set_num_threads(1)


def states_after_two_steps(world, spec):
    reducer = make_reducer(spec, world)
    for step in range(2):
        reducer.reduce(gradients(world.rank, step))
    return reducer.state_dict()


def memory_after_loading(world, spec, states):
    reducer = make_reducer(spec, world)
    reducer.load_state_dict(states)
    loaded = reducer.state_dict()
    assert_replicas_agree(world, reducer.reduce(gradients(world.rank, 2)))
    return loaded


@pytest.mark.parametrize(
    ("spec", "before", "after"),
    [("topk:k=4", 4, 3), ("powersgd:rank=1", 2, 4), ("pkk:k=6,momentum=0.9", 3, 1), ("qsgd-trunc-ef:bits=8", 1, 2)],
)
def test_memory_keeps_its_sum_on_another_number_of_ranks(ranks, spec, before, after):
    saved = ranks.run(before, states_after_two_steps, spec)
    loaded = ranks.run(after, memory_after_loading, spec, saved)
    additive = [key for key in saved[0] if key.startswith(("memory/residual/", "memory/momentum/"))]
    assert additive
    for key in additive:
        assert_close(sum(state[key] for state in loaded), sum(state[key] for state in saved), 1e-6)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@on_ranks(1, 2)
def test_cuda_tensors_are_staged_through_the_host(world):
    for spec in [*LOSSLESS, *SPECS.values()]:
        reducer = make_reducer(spec, world)
        for step in range(2):
            with case(spec, step):
                sums = reducer.reduce({name: tensor.cuda() for name, tensor in gradients(world.rank, step).items()})
                assert all(total.is_cuda and total.isfinite().all() for total in sums.values())
                if spec in LOSSLESS:
                    assert_close({name: total.cpu() for name, total in sums.items()}, exact_sum(world, step), 3e-5)


@pytest.mark.cluster
def test_reported_bytes_agree_with_the_loopback_counter():
    if reason := network.unavailable():
        pytest.skip(reason)
    specs = ["dense", "powersgd", "topk-ring", "randk-twoscale", "signum"]
    finished = run_module("scripts.bench.reducers", "bytes", "--ranks", 3, "--reducers", *specs)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert all(f"`{spec}`" in finished.stdout for spec in specs)


@on_ranks(4)
def test_presets_that_differ_only_in_coding_or_spelling_give_the_same_sums(world):
    twins = {
        "qsgd-split": "qsgd",
        "qsgd-packed": "qsgd",
        "terngrad-split": "terngrad",
        "qsgd-maxnorm-packed": "qsgd-maxnorm",
        "qsgd-multiscale": "qsgd-twoscale",
        "topk-ratio": "topk",
        "topk-flat-ratio": "topk-flat",
    }
    for pair in twins.items():
        first, second = (make_reducer(name, world) for name in pair)
        for step in range(2):
            inputs = gradients(world.rank, step, {**SHAPES, "above the floors": (130, 130)})
            with case(pair):
                assert_same_bits(first.reduce(inputs), second.reduce(inputs))
