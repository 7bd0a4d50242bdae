"""Everything that can refuse a job before its graph is loaded, and what the job then starts with."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dgcn._util.named_code import NamedClass
from dgcn.comm import Communicator, gather_json, require_same, together
from dgcn.config.classic import beyond_classic
from dgcn.errors import DataError, UsageError
from dgcn.graph.vertices import check_split
from dgcn.launch import outside_timeout
from dgcn.partition import ensure_store
from dgcn.partition.store import Store
from dgcn.reducers.spec import format_1_spec
from dgcn.runs.console import Console
from dgcn.runs.folder import RunFolder
from dgcn.runs.graph import vertex_digest
from dgcn.runs.models import reads_features
from dgcn.runs.origin import Origin, is_bare_file
from dgcn.runs.prepared import PreparedSlice
from dgcn.runs.record import RECORD, SEEN, RunRecord, scaling_digest
from dgcn.runs.scaling import fit_scaling
from dgcn.runs.seen import Seen, SharedSeen
from dgcn.runs.start_up import open_everywhere, require_same_flags
from dgcn.runs.stored import StoredRun
from dgcn.runs.tensorboard_log import require_tensorboard
from dgcn.runs.users_model import UsersClass, UsersModel
from dgcn.train import schedules
from dgcn.train.config import TrainConfig
from dgcn.train.kept import Kept
from dgcn.train.starting_point import (
    Earlier,
    find_earlier,
    make_identity,
    require_own_checkpoint,
    require_repeat,
    require_same_model,
)
from dgcn.train.updates import checked_reducer


class Preparation:
    """Building one is collective. `folder`, `origin` and what is in `earlier` are on rank 0 alone."""

    def __init__(
        self, world: Communicator, config: TrainConfig, console: Console, stack: ExitStack, kept: Kept
    ) -> None:
        self._world, self._console, self._stack, self._kept = world, console, stack, kept
        self.folder: RunFolder | None = None
        self.origin: Origin | None = None
        self.earlier = Earlier()
        self._resumed = self._take_folder(config, stack)
        with together(world):
            config = config.resuming(self._resumed, world.size) if config.output.resume else config
            users_class = UsersClass(named) if (named := config.model.users_class) else None
            if users_class is not None:
                config = replace(config, settings={**users_class.defaults, **config.settings})
        self.config = config
        require_same_flags(world, config.flags())
        self.fixed_grid = schedules.fixed_grid(world, config)
        with together(world):
            self.updates = replace(config.updates, reducer=self._reducer_spec())
            # Under the name that was given, since a user's file may move with the project.
            name, options = config.updates.reducer, checked_reducer(self.updates, world).spec
            self._reducer = f"{name.partition(':')[0]}:{options.partition(':')[2]}"
            if world.rank == 0 and config.output.tensorboard:
                require_tensorboard()
        self.store = self._open_store()
        self._identity = make_identity(self.store, config)
        self.users = self._users_model(users_class) if config.model.is_users else None
        with together(world):
            check_split(config.model.split, self.store.facts.num_splits)
            if self.folder is not None and config.output.resume:
                self.earlier = find_earlier(self.folder.path, self._identity, config, console.warn)

    def prepare_graph(self) -> tuple[PreparedSlice, RunRecord]:
        world, config, store = self._world, self.config, self.store
        inherited, self._seen = outside_timeout(world, self._inheritance)
        graph = PreparedSlice(world, store, reads_features(config.model, store.schema))
        scaling, init_sha256 = gather_json(world, inherited)[0]
        if scaling is None:
            scaling = fit_scaling(world, store, graph.vertices, config.model.split) if config.model.rescale else {}
        graph.scaling = scaling
        identity = self._identity | {
            "scaling": scaling_digest(scaling),
            "reducer_options": self._reducer,
            "init_sha256": init_sha256,
        }
        if config.model.embedding_dim or (self.users and self.users.has_a_row_for_each(store.facts.num_vertices)):
            identity["vertices"] = vertex_digest(store, world)
        with together(world):
            if self.folder is not None and self.earlier.checkpoint is not None:
                require_own_checkpoint(self.folder.path, self.earlier.checkpoint, identity)
            if self.folder is not None and config.source is not None and config.repeats:
                require_repeat(config.source, store, init_sha256, config)
        facts, path = asdict(store.facts), str(store.path.resolve())
        code = self.users.digests if self.users else None
        return graph, RunRecord(identity, facts, store.schema, path, world.size, scaling, code)

    def account(self, graph: PreparedSlice) -> tuple[Seen, dict[str, int]]:
        """What the weights will have seen, on rank 0, and how many vertices of `graph` are withheld. Collective."""
        seen, self._seen = SharedSeen(self._world, self._seen), Seen()
        withheld = graph.withhold(seen, self.config.model.split, trains=self.config.loop.epochs > 0)
        return seen.whole(self.folder.path if self.folder else None, self._stack), withheld

    @property
    def lists_seen(self) -> bool:
        """A continued run of format 1 goes on without the list, since its origin's part is unknown."""
        if self._resumed is None or self.earlier.checkpoint is None:
            return True
        return (self._resumed.path / SEEN).exists() or not self.config.data.legacy

    def _take_folder(self, config: TrainConfig, stack: ExitStack) -> StoredRun | None:
        """Returns the run that is being resumed, on every rank."""
        found, output = None, config.output
        with together(self._world):
            if self._world.rank == 0:
                name = config.data.name if output.out is None else output.out
                self.folder = stack.enter_context(closing(RunFolder(output, name, self._console.warn)))
                if output.resume and (self.folder.path / RECORD).exists():
                    found = StoredRun.read(self.folder.path).as_json()
        found = gather_json(self._world, found)[0]
        return None if found is None else StoredRun.from_json(found)

    def _users_model(self, users_class: UsersClass | None) -> UsersModel:
        config, facts = self.config, self.store.facts
        with together(self._world):
            if users_class is not None:
                users_class.refuse_idle_flags(config.model, facts.task)
            code = users_class or config.module
            assert code is not None
            users = UsersModel.of(code, config.model, asdict(facts), config.loop.seed)
            if config.data.weight_column and not {"data", "edge_weight"} & set(users.inputs):
                raise UsageError("the model's forward takes no edge_weight; leave out --weight-column")
        require_same(self._world, "models", users.digests)
        if (
            config.source
            and (self._resumed or config.repeats)
            and (change := users.change_since(config.source.record.code))
        ):
            self._console.warn(change)
        return users

    def _reducer_spec(self) -> str:
        """A run that is resumed or repeated keeps the options that its reducer had, whatever the defaults are now."""
        config, spec = self.config, self.config.updates.reducer
        if config.source is None or not (self._resumed or config.repeats):
            return spec
        if config.source.record.identity.get("reducer") != spec:
            return spec
        resolved = config.source.record.identity.get("reducer_options") or format_1_spec(spec)
        # Only the options, or the record could name other code than the user has.
        if named := NamedClass.parse(spec):
            return str(replace(named, options=(NamedClass.parse(resolved) or named).options))
        return f"{spec.partition(':')[0]}:{resolved.partition(':')[2]}"

    def _open_store(self) -> Store:
        world, config, console = self._world, self.config, self._console
        schema = None
        with together(world):
            if config.output.init_from is not None and world.rank == 0:
                schema = self._schema_of_origin(config.output.init_from)
        schema = gather_json(world, schema)[0]
        for note in config.notes:
            console.say("note", note)
        shape, reader = self.fixed_grid, self._kept.console or console
        open_here = partial(ensure_store, config.data, grid=shape, schema=schema, show_progress=reader.talks)
        key = config.data, shape, schema
        store = self._kept.get("store", key, lambda: open_everywhere(world, open_here, reader))
        if store.facts.task == "unlabelled":
            raise DataError(f"{store.path} has no labels to train on; give them with --labels, or say --task link")
        config.model.check_task(store.facts.task, store.facts.num_classes)
        if store.facts.task == "link" and config.product.schedule == "classic":
            raise beyond_classic("does not support --task link")
        if self.folder is not None:
            console.say("output", str(self.folder.path))
        return store

    def _schema_of_origin(self, text: str) -> dict[str, Any] | None:
        """A run's weights need its feature columns, transforms and classes. A bare file asks for none."""
        if self._resumed is not None:  # The origin may have gone since.
            return None if is_bare_file(Path(text).expanduser()) else self._resumed.record.schema
        self.origin = origin = Origin.read(text, self._console.warn)
        if origin.run is None or not origin.whole:
            return None
        require_same_model(origin.run, self.config)
        return origin.run.record.schema

    def _inheritance(self) -> tuple[tuple[Any, str | None], Seen]:
        """From the run itself or from its origin: any scaling, the first weights' checksum, and what they have seen."""
        text = self.config.output.init_from
        if self.folder is None:
            return (None, None), Seen()
        continued = self._resumed if self.earlier.checkpoint is not None else None
        was_checked = continued is not None and continued.flags.get("eval_every")
        if text is not None and self.store.facts.task == "link" and self.config.loop.eval_every and not was_checked:
            self.origin = self.origin or Origin.read(text, self._console.warn)
            self.origin.require_unseen_edges(self.store)
        if continued is not None:
            seen = Seen.read(continued.path / SEEN) if text is not None and self.lists_seen else Seen()
            return (continued.record.scaling, continued.record.identity.get("init_sha256")), seen
        if text is None:
            return (None, None), Seen()
        self.origin = origin = self.origin or Origin.read(text, self._console.warn)
        origin.check(self.store, self.config.model)
        if (inherited := origin.seen(self.store)) is None:
            self._console.say("note", f"which vertices trained {text} is unknown, so they may be among those scored")
        return (origin.weights.scaling, origin.weights.sha256), inherited or Seen()
