"""The HTML page. It has no scripts, fetches nothing, and escapes every piece of text."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from html import escape

from dgcn._util.units import BYTE_KINDS, printable, readable_bytes, readable_seconds
from dgcn.report import charts
from dgcn.report.comparison import Comparison, Group
from dgcn.report.runs import Run
from dgcn.report.table import Column, bytes_reader, metric_title, run_columns

_START = '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta name="generator" content="dgcn">'

_PHASE_COLOURS = ("#77aadd", "#ee8866", "#eedd88", "#ffaabb", "#99ddff", "#44bb99", "#bbcc33", "#aaaa00")
"""Paul Tol's light scheme, so that a phase is not taken for a run."""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 78rem; margin: 0 auto;
  padding: 1.5rem 1rem 3rem; overflow-wrap: break-word; print-color-adjust: exact }
h1 { margin: 0 } h2 { font-size: 1.2rem; margin: 2.2rem 0 0; padding-top: .8rem; border-top: 1px solid #d8dee4 }
p { color: #57606a; margin: .2rem 0 .7rem } summary { cursor: pointer; margin-top: 1rem }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-size: 13px; width: 100% }
th, td { padding: .3rem .4rem; text-align: left; border-bottom: 1px solid #eaeef2 }
th { vertical-align: bottom; border-bottom-color: #8c959f } tbody tr:hover { background: #f6f8fa }
td > div { width: max-content; max-width: 20rem; unicode-bidi: isolate }
.number { text-align: right; font-variant-numeric: tabular-nums } td.number { white-space: nowrap }
.swatch { display: inline-block; width: .8em; height: .8em; border-radius: 2px; margin-right: .4em }
.legend { display: flex; flex-wrap: wrap; gap: .1rem 1.2rem; padding: 0; margin: .4rem 0; list-style: none;
  font-size: 13px } .legend li { min-width: 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 26rem), 1fr)); gap: 1rem }
.charts img { width: 100% }
td.bars { min-width: 11rem; width: calc(72% / var(--columns)) } .bar { display: flex; align-items: center }
td > div.bar { width: auto; max-width: none } .bar i { height: 1.1em; flex: none }
.bar span { padding-left: .4rem; white-space: nowrap }
dl { columns: 16rem; font-size: 13px } dt, dd { display: inline; margin: 0 } dt { color: #57606a }
"""


def render_page(comparison: Comparison, title: str) -> str:
    heading, count = escape(printable(title)), len(comparison.runs)
    graphs = escape(", ".join(comparison.graphs.values()))
    repeats = f"; repeats of a seed ({comparison.repeats}) are listed under Runs only" if comparison.repeats else ""
    runs = _section("Runs", "Times are medians over epochs; bytes are what all ranks sent.", _run_table(comparison))
    parts = [
        _START,
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{heading}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{heading}</h1>\n<p>{count} {'run' if count == 1 else 'runs'} on {graphs}{repeats}</p>",
        _means(comparison) if comparison.averages else runs,
        _curves(comparison),
        _phases(comparison),
        _bytes(comparison),
        _scaling(comparison),
        _trade_off(comparison),
        runs if comparison.averages else "",
        _shared_settings(comparison),
        "</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _run_table(comparison: Comparison) -> str:
    columns = run_columns(comparison)

    def row(run: Run) -> list[str]:
        name = _text(run.name, comparison.variant_of[run].colour)
        return [name, *(_cell(column, column.read(run)) for column in columns[1:])]

    return _table([_heading(column) for column in columns], map(row, comparison.runs))


def _means(comparison: Comparison) -> str:
    columns = [column for column in run_columns(comparison) if column.name.startswith(("val_", "test_", "epoch_s"))]
    columns = [column for column in columns if column.show]
    columns.append(Column("bytes", "sent per epoch", bytes_reader(*BYTE_KINDS), readable_bytes))

    counted = ["seed", *["split"] * ("split" in comparison.varying)]

    def row(group: Group) -> list[str]:
        cells = (_cell(column, group.mean(column.read), group.deviation(column.read)) for column in columns)
        return [*_group_cells(group), *(_text(str(group.count(name))) for name in counted), *cells]

    headings = ["<th>settings</th><th>grid</th>", *(f"<th>{name}s</th>" for name in counted), *map(_heading, columns)]
    table = _table(headings, (row(group) for group in comparison.groups if group.runs[0].summary))
    return _section(f"Over {comparison.averaged_over}", "Mean ± standard deviation.", table)


def _curves(comparison: Comparison) -> str:
    wanted = {"loss": "training loss"} | {f"val_{m}": f"validation {metric_title(m)}" for m in comparison.metrics}
    images = {f"{title} by epoch": charts.curves(comparison, name, title) for name, title in wanted.items()}
    shown = _charts(comparison, images)
    note = (
        f"Lines are means over {comparison.averaged_over}, and bands span them. Thin lines outlast the others."
        if comparison.averages
        else ""
    )
    return _section("Curves", note if shown else "No run has finished an epoch.", shown)


def _phases(comparison: Comparison) -> str:
    timed = [(group, phases) for group in comparison.groups if (phases := group.phases)]
    if not timed:
        return _section("Time by phase", "Train with --timing to record it.", "")
    totals = sum((phases for _, phases in timed), Counter[str]())
    colours = {name: shade for (name, _), shade in zip(totals.most_common(), _PHASE_COLOURS, strict=False)}
    rest = {"remaining phases": "#afb8c1"} if len(totals) > len(colours) else {}
    longest = max(phases.total() for _, phases in timed)
    rows = []
    for group, phases in timed:
        parts = [(name, shade, phases[name]) for name, shade in colours.items()]
        parts += [(name, shade, phases.total() - sum(part[2] for part in parts)) for name, shade in rest.items()]
        rows.append([*_group_cells(group), _bar(parts, longest, readable_seconds, columns=1)])
    note = "One training step, as the mean over ranks, forward and backward together."
    note += " Runs without --timing are left out." if len(timed) < len(comparison.groups) else ""
    headings = ["<th>settings</th><th>grid</th><th>time per epoch</th>"]
    return _section("Time by phase", note, _legend(colours | rest) + _table(headings, rows))


def _bytes(comparison: Comparison) -> str:
    sending = [group for group in comparison.groups if group.mean(bytes_reader(*BYTE_KINDS))]
    if not sending:
        return _section("Bytes by kind", "No run has recorded any: a single rank needs no network.", "")
    sent = {kind: [group.mean(bytes_reader(kind)) or 0 for group in sending] for kind in BYTE_KINDS}
    rows = (
        [
            *_group_cells(group),
            *(
                _bar([(kind, group.variant.colour, sizes[index])], max(sizes), readable_bytes, columns=len(sent))
                for kind, sizes in sent.items()
            ),
        ]
        for index, group in enumerate(sending)
    )
    headings = [f"<th>{name}</th>" for name in ("settings", "grid", *BYTE_KINDS)]
    return _section(
        "Bytes by kind", "Sent per epoch by all ranks. Each column has its own scale.", _table(headings, rows)
    )


def _scaling(comparison: Comparison) -> str:
    images = {"time per epoch against rank count": charts.time_against_ranks(comparison)}
    shown = _charts(comparison, images | {"speed-up against rank count": charts.speed_up(comparison)})
    note = "Lines join the fastest grid at each rank count." if shown else "No run has finished an epoch."
    rows = [
        [*_group_cells(group), *map(_number, (str(group.ranks), f"{scaling[0]:.2f}", f"{scaling[1]:.0%}"))]
        for group in sorted(comparison.groups, key=lambda group: comparison.variants.index(group.variant))
        if (scaling := comparison.scaling(group))
    ]
    if rows:
        note += " Speed-up and efficiency are against the same settings on the fewest ranks."
        numbers = (f"<th class=number>{name}</th>" for name in ("ranks", "speed-up", "efficiency"))
        shown += _table(["<th>settings</th><th>grid</th>", *numbers], rows)
    return _section("Time against rank count", note, shown)


def _trade_off(comparison: Comparison) -> str:
    images = {
        f"test {metric_title(metric)} against {title}": charts.score_against_bytes(comparison, metric, kinds, title)
        for metric in comparison.metrics
        for kinds, title in ((BYTE_KINDS, "all bytes per epoch"), (("gradients",), "gradient bytes per epoch"))
    }
    shown = _charts(comparison, images)
    note = "Runs on one rank send nothing, and are left out." if shown else "It needs test scores from several ranks."
    return _section(f"{'Accuracy' if set(comparison.metrics) <= {'accuracy'} else 'Score'} against bytes", note, shown)


def _shared_settings(comparison: Comparison) -> str:
    shared = comparison.shared.items()
    items = "".join(f"<div><dt>{escape(name)}</dt> <dd>{escape(value)}</dd></div>" for name, value in shared)
    return f"<details><summary>Settings that all runs share</summary><dl>{items}</dl></details>" if items else ""


def _section(title: str, note: str, body: str) -> str:
    return f"<section>\n<h2>{title}</h2>\n<p>{note}</p>\n{body}\n</section>"


def _charts(comparison: Comparison, images: dict[str, bytes | None]) -> str:
    tags = "\n".join(
        f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
        for description, svg in images.items()
        if svg
    )
    legend = _legend({variant.label: variant.colour for variant in comparison.variants})
    return f'{legend}<div class="charts">\n{tags}\n</div>' if tags else ""


def _legend(colours: dict[str, str]) -> str:
    items = "".join(f"<li>{_swatch(shade)}<bdi>{escape(label)}</bdi></li>" for label, shade in colours.items())
    return f'<ul class="legend">{items}</ul>'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    head = f"<thead><tr>{''.join(headings)}</tr></thead>"
    return f'<div class="scroll"><table>{head}\n<tbody>\n{body}\n</tbody></table></div>'


def _heading(column: Column) -> str:
    return f"{'<th class=number>' if column.show else '<th>'}{escape(column.heading)}</th>"


def _group_cells(group: Group) -> list[str]:
    return [_text(group.variant.label, group.variant.colour), _text(group.place)]


def _cell(column: Column, value: float | str | None, deviation: float | None = None) -> str:
    if column.show is None or isinstance(value, str):
        return _text(str(value))
    shown = "–" if value is None else column.show(value) + ("" if deviation is None else f" ± {column.show(deviation)}")
    return _number(shown)


def _number(shown: str) -> str:
    return f'<td class="number">{escape(shown)}</td>'


def _text(text: str, shade: str | None = None) -> str:
    return f"<td><div>{_swatch(shade) if shade else ''}{escape(text)}</div></td>"


def _swatch(shade: str) -> str:
    return f'<span class="swatch" style="background:{shade}"></span>'


def _bar(parts: Sequence[tuple[str, str, float]], longest: float, show: Callable[[float], str], columns: int) -> str:
    """`parts` are (name, colour, amount)."""
    pieces = "".join(
        f'<i style="width:calc((100% - 4.5rem) * {amount / longest:.4f});background:{shade}" '
        f'title="{escape(name)}: {show(amount)}"></i>'
        for name, shade, amount in parts
        if amount > 0
    )
    total = show(sum(amount for _, _, amount in parts))
    return f'<td class="bars" style="--columns:{columns}"><div class="bar">{pieces}<span>{total}</span></div></td>'
