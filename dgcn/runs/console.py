"""What rank 0 prints: a progress bar on a terminal, plain lines elsewhere, and one summary."""

from __future__ import annotations

import sys
import time
from typing import Any

from tqdm import tqdm

from dgcn._util.stdout import say
from dgcn._util.units import printable, readable_bytes, readable_memory, readable_seconds

_LINES_PER_RUN = 20
_LONGEST_SILENCE = 30.0


class Console:
    def __init__(self, *, speaks: bool, quiet: bool) -> None:
        self._warns = speaks
        self.talks = speaks and not quiet
        self._bar: Any = None
        self._epochs = 0
        self._last_line = 0.0

    def say(self, label: str, text: str) -> None:
        if self.talks:
            say(f"{label:<10}{printable(text)}", tqdm.write)

    def warn(self, text: str) -> None:
        if self._warns:
            say(f"warning: {printable(text)}", tqdm.write, sys.stderr)

    def start_epochs(self, done: int, epochs: int) -> None:
        self._epochs = epochs
        if self.talks and sys.stdout.isatty():
            self._bar = tqdm(total=epochs, initial=done, unit="epoch", file=sys.stdout, leave=False, dynamic_ncols=True)

    def show_epoch(self, line: dict[str, Any]) -> None:
        scores = "  ".join(f"{name} {line[name]:.4f}" for name in line if name == "loss" or name.startswith("val_"))
        epoch, now = line["epoch"], time.monotonic()
        on_the_beat = epoch % max(1, self._epochs // _LINES_PER_RUN) == 0 or epoch == self._epochs
        if self._bar is not None:
            self._bar.set_postfix_str(scores, refresh=False)
            self._bar.update()
        elif on_the_beat or now - self._last_line > _LONGEST_SILENCE:
            self._last_line = now
            self.say("epoch", f"{epoch}/{self._epochs}  {scores}  {readable_seconds(line['seconds'])}")

    def end_epochs(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def show_summary(self, summary: dict[str, Any], scores: dict[str, float]) -> None:
        early = ", stopped early" if summary["stopped_early"] else ""
        best = f"; best weights from epoch {summary['best_epoch']}" if summary["best_epoch"] else ""
        self.say("trained", f"{summary['epochs']} epochs{early}{best}")
        for metric in dict.fromkeys(name.partition("_")[2] for name in scores):
            splits = (
                f"{split} {scores[key]:.4f}"
                for split in ("train", "val", "test")
                if (key := f"{split}_{metric}") in scores
            )
            self.say(metric + " ", "  ".join(splits))
        if summary["epoch_seconds"] is not None:
            over = f" of {len(summary['runs'])} runs" if len(summary["runs"]) > 1 else ""
            each, setup = (readable_seconds(summary[key]) for key in ("epoch_seconds", "setup_seconds"))
            how = " as a CUDA graph" if summary["replayed_epochs"] else ""
            self.say("time", f"{each} per epoch{how} (median{over}), {setup} to set up")
        if summary["world_size"] > 1 and summary["epoch_bytes"]:
            kinds = ", ".join(f"{kind} {readable_bytes(size)}" for kind, size in summary["epoch_bytes"].items())
            self.say("traffic", f"per epoch: {kinds}; {readable_bytes(sum(summary['setup_bytes'].values()))} to set up")
        self.say("memory", f"{readable_memory(max(summary['peak_memory_bytes']))} at the peak, on the largest rank")
        if summary.get("timing"):
            self._show_phases(summary["timing"])

    def _show_phases(self, phases: dict[str, Any]) -> None:
        width = max(map(len, phases))

        def row(name: str, cells: list[str]) -> str:
            return f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in cells)

        self.say("phases", row("per epoch, over ranks", ["time min", "mean", "max", "sent min", "mean", "max"]))
        for name, phase in phases.items():
            times, sizes = phase["seconds"].values(), phase["bytes"].values()
            self.say("", row(name, [*map(readable_seconds, times), *map(readable_bytes, sizes)]))
        seconds, size = (sum(phase[quantity]["mean"] for phase in phases.values()) for quantity in ("seconds", "bytes"))
        self.say("", row("total", ["", readable_seconds(seconds), "", "", readable_bytes(size)]))
