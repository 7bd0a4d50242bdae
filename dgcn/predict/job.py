"""One prediction job, from a connected world to a finished file."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from dgcn._util.arguments import options_from
from dgcn._util.outputs import refuse_to_replace, require_writable
from dgcn.comm import Communicator, together
from dgcn.config.model import ATTENTION, ModelOptions
from dgcn.errors import UsageError
from dgcn.graph import LocalGraph
from dgcn.grid import Grid
from dgcn.launch import outside_timeout
from dgcn.nn.links import SliceLinks, decoder_of
from dgcn.nn.models import Model
from dgcn.partition.ready import settled_flags
from dgcn.partition.store import Store
from dgcn.predict.attention import attention_pieces
from dgcn.predict.columns import Columns
from dgcn.predict.links import pair_pieces, suggestion_pieces
from dgcn.predict.options import PredictConfig, ResultOptions
from dgcn.predict.parts import Parts
from dgcn.predict.stream import Delivery, Stream
from dgcn.predict.trained import class_names, open_graph, read_run, without_table_flags
from dgcn.predict.vertices import infer, own_ids, vertex_pieces
from dgcn.predict.writers import Lengths, Writer, output_paths, refuse_inputs, refuse_padded_names
from dgcn.runs.console import Console
from dgcn.runs.gpu_shortage import explaining_shortage
from dgcn.runs.graph import is_own, require_edge_weights, require_same_random_features, require_same_vertices
from dgcn.runs.models import make_model, model_on, reads_features
from dgcn.runs.origin import seen_by
from dgcn.runs.prepared import PreparedSlice
from dgcn.runs.record import SEEN
from dgcn.runs.seen import Seen, SharedSeen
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
        inputs = [*config.data.paths, *filter(None, [options.pairs])]
        with together(world):
            if world.rank == 0:  # before the work, so that a bad --out costs none
                _check_destination(options, inputs)
        parts = Parts(world, stack, options.path, options.overwrite) if options.parts else None
        request = without_table_flags(config.data) if options.pairs else config.data
        store = open_everywhere(world, lambda: open_graph(run, request, options.with_labels, console.talks), console)
        if options.with_labels and not store.facts.has_labels:
            raise UsageError(f"--with-labels needs labels, and {store.path} has none")
        dtype = torch.bfloat16 if run.flags.get("dtype") == "bf16" and options.kernel != "native" else torch.float32
        split = settings.split if settings.split < store.facts.num_splits else 0
        columns = Columns(facts["task"], class_names(run), options.output, store.facts.num_sources)
        refuse_padded_names(columns, store.facts.num_vertices, options)
        seen = outside_timeout(world, lambda: _check_graph(run, store, options) if world.rank == 0 else Seen())
        if settings.embedding_dim:
            require_same_vertices(run, store, world)
        pairs = outside_timeout(world, lambda: _asked_pairs(config, store, world.rank, console))
        source = PreparedSlice(world, store, reads_features(settings, run.record.schema))
        source.scaling = run.record.scaling
        source.withhold(SharedSeen(world, seen), split, trains=False)
        flags = {**run.flags, "kernel": options.kernel, "split": split}
        stack.enter_context(explaining_shortage(grid, source, flags, facts["num_classes"], training=False))
        graph = LocalGraph(grid, source, kernel=options.kernel, dtype=dtype, split=split)
        model = model_on(graph, settings, facts["num_classes"], seed=0).eval()
        load_weights(world, model, weights)
        with together(world):
            ids = own_ids(store, graph.positions)
        lengths, to = Lengths.of_ids(world, ids), Delivery(world, store.facts.num_vertices, world.size if parts else 1)
        if options.output == "attention":
            total, stream = attention_pieces(model, graph, ids, to)
        elif options.top_k or options.pairs:
            total, stream = _link_pieces(model, graph, ids, store, options.top_k, pairs, to)
        else:
            total, stream = vertex_pieces(model, graph, ids, run, store, options, to)

        with grid.timer.phase("writing predictions"), ExitStack() as files:
            writer = None
            with together(world):
                if world.rank < to.writers:
                    writer = Writer(files, parts.own if parts else options.path, options, columns, total, lengths)
                    refuse_inputs(writer.paths, inputs)
            for rows in stream:
                with together(world):
                    if writer is not None:
                        writer.write(rows)
            with together(world):
                files.close()
            if parts is not None:
                parts.finish()
    if writer is not None:
        for note in writer.notes():
            console.say("note", note)
        unit = "edges" if options.output == "attention" else "pairs" if options.top_k or options.pairs else "vertices"
        console.say("wrote", f"{' and '.join(map(str, [options.path] if parts else writer.paths))}: {total:,} {unit}")


def _check_destination(options: ResultOptions, inputs: list[str]) -> None:
    outputs = output_paths(options.path, options)
    refuse_inputs(outputs, inputs)
    if not options.parts:
        refuse_to_replace(outputs, options.overwrite)
        require_writable(options.path)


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


def _link_pieces(
    model: Model, graph: LocalGraph, ids: pa.Array, store: Store, k: int | None, pairs: np.ndarray, to: Delivery
) -> Stream:
    scorer = SliceLinks(graph), infer(model, graph, store), decoder_of(getattr(model, "decoder", None), None)
    return suggestion_pieces(*scorer, store, ids, k, to) if k else pair_pieces(*scorer, ids, pairs)


def _check_graph(run: StoredRun, store: Store, options: ResultOptions) -> Seen:
    """Returns the vertices that `--with-labels` may not show as held out."""
    require_edge_weights(run, store)
    require_same_random_features(run, store)
    if not options.with_labels:
        return Seen()
    if is_own(run, store):
        return Seen.read(run.path / SEEN) if run.record.identity.get("init_sha256") else Seen()
    return Seen() if settled_flags(store)["split_fractions"] else seen_by(run, store)
