"""One prediction job, from a connected world to a finished file."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import numpy as np
import pyarrow as pa

from dgcn._util.outputs import refuse_to_replace, require_writable
from dgcn.comm import Communicator, together
from dgcn.config.model import ATTENTION
from dgcn.errors import UsageError
from dgcn.grid import Grid
from dgcn.launch import outside_timeout
from dgcn.nn.links import SliceLinks, decoder_of
from dgcn.partition.store import Store
from dgcn.predict.attention import attention_pieces
from dgcn.predict.columns import Columns
from dgcn.predict.links import pair_pieces, suggestion_pieces
from dgcn.predict.options import PredictConfig, ResultOptions
from dgcn.predict.parts import Parts
from dgcn.predict.stream import Delivery, Stream
from dgcn.predict.vertices import own_ids, vertex_pieces
from dgcn.predict.writers import Lengths, Writer, output_paths, refuse_inputs, refuse_padded_names
from dgcn.runs.console import Console
from dgcn.runs.graph import is_own
from dgcn.runs.origin import seen_by
from dgcn.runs.record import SEEN
from dgcn.runs.seen import Seen
from dgcn.runs.start_up import open_everywhere, require_same_flags
from dgcn.runs.stored import StoredRun
from dgcn.trained.graphs import has_real_splits, open_graph, without_table_flags
from dgcn.trained.inference import Inference, require_fitting_graph
from dgcn.trained.run import TrainedRun


def predict(world: Communicator, config: PredictConfig) -> None:
    """Collective."""
    options = config.result
    console = Console(speaks=world.rank == 0, quiet=options.quiet)
    require_same_flags(world, asdict(options) | asdict(config.data))
    grid = Grid(world, None if options.grid == "auto" else options.grid)
    run = TrainedRun(world, options.folder, options.model or config.module, console.warn)
    _check_output(run, options)

    with ExitStack() as stack:
        inputs = [*config.data.paths, *filter(None, [options.pairs])]
        with together(world):
            if world.rank == 0:  # before the work, so that a bad --out costs none
                _check_destination(options, inputs)
        parts = Parts(world, stack, options.path, options.overwrite) if options.parts else None
        request = without_table_flags(config.data) if options.pairs else config.data
        open_here = partial(open_graph, run.stored, request, options.with_labels, console.talks)
        store = open_everywhere(world, open_here, console)
        if options.with_labels and not store.facts.has_labels:
            raise UsageError(f"--with-labels needs labels, and {store.path} has none")
        columns = Columns(run.facts["task"], run.class_names, options.output, store.facts.num_sources)
        refuse_padded_names(columns, store.facts.num_vertices, options)
        require_fitting_graph(grid, run, store)
        shows_splits = options.with_labels and world.rank == 0
        seen = outside_timeout(world, lambda: _not_held_out(run.stored, store) if shows_splits else Seen())
        pairs = outside_timeout(world, lambda: _asked_pairs(config, store, world.rank, console))
        inference = Inference(grid, run, store, options.kernel, seen, console, stack)
        with together(world):
            ids = own_ids(store, inference.graph.positions)
        lengths, to = Lengths.of_ids(world, ids), Delivery(world, store.facts.num_vertices, world.size if parts else 1)
        if options.output == "attention":
            total, stream = attention_pieces(inference.network, ids, to)
        elif options.top_k or options.pairs:
            total, stream = _link_pieces(inference, ids, options.top_k, pairs, to)
        else:
            total, stream = vertex_pieces(inference, ids, options, to)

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


def _check_output(run: TrainedRun, options: ResultOptions) -> None:
    task, settings, asks_for_links = run.facts["task"], run.settings, bool(options.top_k or options.pairs)
    if options.threshold:
        run.threshold(options.threshold)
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


def _link_pieces(inference: Inference, ids: pa.Array, k: int | None, pairs: np.ndarray, to: Delivery) -> Stream:
    scorer = SliceLinks(inference.graph), inference.outputs(), decoder_of(inference.network.decoder, None)
    return suggestion_pieces(*scorer, inference.store, ids, k, to) if k else pair_pieces(*scorer, ids, pairs)


def _not_held_out(run: StoredRun, store: Store) -> Seen:
    """The vertices that `--with-labels` may not show as held out."""
    if is_own(run, store):
        return Seen.read(run.path / SEEN) if run.record.identity.get("init_sha256") else Seen()
    return seen_by(run, store) if has_real_splits(run, store) else Seen()
