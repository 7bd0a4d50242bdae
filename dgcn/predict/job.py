"""One prediction job, from a connected world to a finished file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from dgcn._util.arguments import options_from
from dgcn.comm import Communicator, gather_json, together
from dgcn.comm.transfer import broadcast_bytes
from dgcn.config.model import ATTENTION, ModelOptions
from dgcn.errors import DataError, UsageError
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.launch import outside_timeout
from dgcn.nn import probabilities
from dgcn.nn.links import SliceLinks, decoder_of
from dgcn.nn.models import Model, inputs_of
from dgcn.partition.ready import settled_flags
from dgcn.partition.store import Store
from dgcn.predict.attention import attention_pieces
from dgcn.predict.columns import Columns
from dgcn.predict.links import Stream, pair_pieces, suggestion_pieces
from dgcn.predict.options import PredictConfig, ResultOptions
from dgcn.predict.stream import Rows, pieces
from dgcn.predict.trained import class_names, open_graph, read_run, without_table_flags
from dgcn.predict.writers import Writer, output_paths, refuse_to_destroy
from dgcn.runs.console import Console
from dgcn.runs.gpu_shortage import explaining_shortage
from dgcn.runs.graph import is_own, require_edge_weights, require_same_random_features, require_same_vertices
from dgcn.runs.models import make_model, model_on, reads_features
from dgcn.runs.origin import seen_by
from dgcn.runs.prepared import PreparedGraph
from dgcn.runs.record import SEEN
from dgcn.runs.scaling import target_units
from dgcn.runs.seen import Seen
from dgcn.runs.start_up import open_everywhere, require_same_flags
from dgcn.runs.stored import StoredRun
from dgcn.runs.weights import Weights, load_weights, require_fit


def predict(world: Communicator, config: PredictConfig) -> None:
    """Collective."""
    options = config.result
    console = Console(speaks=world.rank == 0, quiet=options.quiet)
    require_same_flags(world, asdict(options) | asdict(config.data))
    grid = Grid(world, None if options.grid == "auto" else options.grid)
    run = read_run(world, Path(options.run).expanduser())
    facts, settings = run.record.facts, options_from(ModelOptions, run.flags)
    _check_output(run, settings, options)
    with together(world):
        weights = Weights.read(run.path, console.warn) if world.rank == 0 else None
        if weights is not None and not settings.embedding_dim:  # before the graph, which may take long to store
            require_fit(weights, make_model(settings, facts["num_features"], facts["num_classes"], seed=0))

    with ExitStack() as stack:
        writer = None
        with together(world):
            if world.rank == 0:  # before the work, so that a bad --out costs none
                refuse_to_destroy(options, [*config.data.paths, *filter(None, [options.pairs])])
                writer = Writer(stack, options)
        request = without_table_flags(config.data) if options.pairs else config.data
        store = open_everywhere(world, lambda: open_graph(run, request, options.with_labels, console.talks), console)
        if options.with_labels and not store.facts.has_labels:
            raise UsageError(f"--with-labels needs labels, and {store.path} has none")
        dtype = torch.bfloat16 if run.flags.get("dtype") == "bf16" and options.kernel != "native" else torch.float32
        split = settings.split if settings.split < store.facts.num_splits else 0
        seen = outside_timeout(world, lambda: _check_graph(run, store, options) if world.rank == 0 else Seen())
        seen = Seen.decode(broadcast_bytes(world, seen.encode()))
        pairs = outside_timeout(world, lambda: _asked_pairs(config, store, world.rank, console))
        source = PreparedGraph(store, run.record.scaling, seen, reads_features(settings, run.record.schema))
        flags = {**run.flags, "kernel": options.kernel, "split": split}
        stack.enter_context(explaining_shortage(grid, source, flags, facts["num_classes"], training=False))
        graph = LocalGraph(grid, source, kernel=options.kernel, dtype=dtype, split=split)
        model = model_on(graph, settings, facts["num_classes"], seed=0).eval()
        load_weights(world, model, weights)
        with together(world):
            names = store.read_ids(graph.positions.start, graph.positions.stop)
            ids = pa.array(names, pa.large_string() if names.dtype == np.object_ else pa.int64())
        total, id_length = store.facts.num_vertices, max(gather_json(world, _longest(ids)))
        if options.output == "attention":
            total, stream = attention_pieces(model, graph, ids)
        elif options.top_k or options.pairs:
            total, stream = _link_pieces(model, graph, ids, store, options.top_k, pairs)
        else:
            stream = _vertex_pieces(model, graph, ids, run, store, options)

        columns = Columns(facts["task"], class_names(run), options.output, store.facts.num_sources)
        with grid.timer.phase("writing predictions"):
            for rows in stream:
                with together(world):
                    if writer is not None and rows is not None:
                        writer.write(rows, columns, total, id_length)
            with together(world):
                stack.close()
    for note in writer.notes() if writer else []:
        console.say("note", note)
    unit = "edges" if options.output == "attention" else "pairs" if options.top_k or options.pairs else "vertices"
    console.say("wrote", f"{' and '.join(map(str, output_paths(options)))}: {total:,} {unit}")


def _check_output(run: StoredRun, settings: ModelOptions, options: ResultOptions) -> None:
    task, asks_for_links = run.record.facts["task"], bool(options.top_k or options.pairs)
    if options.output == "probabilities" and task == "regression":
        raise UsageError(f"{run.path} is a regression, which has no probabilities; leave out --output")
    if options.output == "attention" and settings.model not in ATTENTION:
        raise UsageError(f"{run.path} is a {settings.model} model, which has no attention; leave out --output")
    if asks_for_links and task != "link":
        raise UsageError(f"--top-k and --pairs need a run of --task link, and {run.path} is {task}")
    if task == "link" and not asks_for_links and options.output in ("classes", "probabilities"):
        raise UsageError(f"{run.path} predicts links; say --top-k K, --pairs FILE or --output embeddings")
    if "sides" in run.record.schema and (options.format == ".npy" or options.output == "attention"):
        raise UsageError(f"in {run.path} an id needs its side, which an .npy file and --output attention cannot show")


def _asked_pairs(config: PredictConfig, store: Store, rank: int, console: Console) -> np.ndarray:
    if rank or not config.result.pairs:
        return np.empty((2, 0), np.int32)
    from dgcn.partition.pairs import read_pairs  # The readers would cost every rank time and memory.

    pairs, notes = read_pairs(config.result.pairs, config.data, store)
    for note in notes:
        console.say("note", note)
    return pairs


def _infer(
    model: Model, graph: LocalGraph, store: Store, hidden: bool = False, units: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    with torch.no_grad(), graph.grid.timer.phase("inference"):
        outputs = (model.embed if hidden else model)(inputs_of(model, graph), graph)
    if units is not None:
        outputs = outputs.float() * units[1] + units[0]
    with together(graph.grid.world):
        if not outputs.isfinite().all():
            raise DataError(f"the model's outputs are not finite: the features in {store.path} are too large for it")
    return outputs


def _link_pieces(
    model: Model, graph: LocalGraph, ids: pa.Array, store: Store, k: int | None, pairs: np.ndarray
) -> Stream:
    scorer = SliceLinks(graph), _infer(model, graph, store), decoder_of(getattr(model, "decoder", None), None)
    return suggestion_pieces(*scorer, store, ids, k) if k else pair_pieces(*scorer, ids, pairs)


def _vertex_pieces(
    model: Model, graph: LocalGraph, ids: pa.Array, run: StoredRun, store: Store, options: ResultOptions
) -> Iterator[Rows | None]:
    grid, task = graph.grid, run.record.facts["task"]
    units = target_units(run.record.scaling, grid.device) if options.output == "classes" else None
    # For links, the model's outputs are themselves the vectors that matter.
    outputs = _infer(model, graph, store, options.output == "embeddings" and task != "link", units)
    # Splits that were drawn for another graph say nothing about this run.
    in_splits = is_own(run, store) or not settled_flags(store)["split_fractions"]
    arrays = _own_arrays(graph, outputs.float(), task, options, in_splits)
    return pieces(grid.world, Rows(ids, arrays), store.facts.num_vertices, outputs.shape[1])


def _check_graph(run: StoredRun, store: Store, options: ResultOptions) -> Seen:
    """Returns the vertices that `--with-labels` may not show as held out."""
    require_edge_weights(run, store)
    require_same_random_features(run, store)
    if run.flags.get("embedding_dim"):
        require_same_vertices(run, store)
    if not options.with_labels:
        return Seen()
    if is_own(run, store):
        return Seen.read(run.path / SEEN) if run.record.identity.get("init_sha256") else Seen()
    return Seen() if settled_flags(store)["split_fractions"] else seen_by(run, store)


def _own_arrays(
    graph: LocalGraph, outputs: Tensor, task: str, options: ResultOptions, in_splits: bool
) -> dict[str, np.ndarray]:
    tensors = {"origins": graph.origins}
    if options.output == "embeddings":
        tensors["embeddings"] = outputs
    else:
        tensors["predictions"] = (
            outputs.argmax(1) if task == "multiclass" else outputs > 0 if task == "multilabel" else outputs
        )
    if options.output == "probabilities":
        tensors["probabilities"] = probabilities(outputs, task)
    if options.with_labels:
        roles = graph.train_mask + 2 * graph.val_mask + 3 * graph.test_mask
        tensors |= {"labels": graph.y, "splits": roles * in_splits}
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _longest(ids: pa.Array) -> int:
    return 0 if pa.types.is_integer(ids.type) else pc.max(pc.utf8_length(ids)).as_py() or 0
