"""The report of real runs, read back as a browser and a spreadsheet would."""

import base64
import json
import re
import shutil
from html.parser import HTMLParser
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest

from dgcn.report import charts
from dgcn.report.cli import main
from dgcn.report.comparison import Comparison
from dgcn.report.runs import read_runs
from tests.support.commands import read_losses, read_metrics, train_on
from tests.support.files import require_attributes
from tests.support.graphs import Case
from tests.support.runs import attempt, crash, read_rows, read_summary, save_store, snapshot


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.images = [], [], {}
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "img":
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.images[attributes["alt"]] = ElementTree.fromstring(svg)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    graph = save_store(Case(vertices=200, edges=600).build().as_pyg(), tmp_path_factory.mktemp("graph") / "graph")
    return ["--graph", str(graph), "--hidden", "16", "--epochs", "4", "--pack-kib", "0"]


@pytest.fixture(scope="module")
def runs(ranks, usual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for size, reducer in ((1, "dense"), (2, "dense"), (2, "topk")):
        for seed in (0, 1):
            flags = ["--reducer", reducer, "--seed", seed, "--timing", "--dense-warmup", 1]
            train_on(ranks, size, folder / f"{size}-{reducer}-{seed}", *usual, *flags)
    return folder


@pytest.fixture(scope="module")
def report(runs, tmp_path_factory):
    page = tmp_path_factory.mktemp("report") / "new" / "page.html"
    assert main([str(runs), str(runs / "1-dense-0"), "--out", str(page)]) == 0
    return page


def test_the_csv_holds_each_run_s_figures_once(runs, report):
    rows = read_rows(report.with_suffix(".csv"))
    assert [row["run"] for row in rows] == sorted(folder.name for folder in runs.iterdir())
    for row in rows:
        summary, lines = read_summary(runs / row["run"]), read_metrics(runs / row["run"])
        assert row["run"] == f"{row['ranks']}-{row['reducer']}-{row['seed']}"
        for name in ("test_accuracy", "val_accuracy", "epoch_seconds", "epochs", "best_epoch"):
            assert float(row[name]) == summary[name]
        for kind in ("adjacency", "activations", "gradients"):
            assert float(row[f"{kind}_bytes"]) == fmean(line["bytes"][kind] for line in lines)
        assert int(row["peak_memory_bytes"]) == max(summary["peak_memory_bytes"])


def test_the_page_has_every_view_and_needs_nothing_else(runs, report):
    page = Page(report)
    assert set(page.images) == {
        "training loss by epoch",
        "validation accuracy by epoch",
        "time per epoch against rank count",
        "speed-up against rank count",
        "test accuracy against all bytes per epoch",
        "test accuracy against gradient bytes per epoch",
    }
    bars = {attributes["title"].partition(":")[0] for tag, attributes in page.tags if tag == "i"}
    assert {"activations", "gradients", "gradient reduction"} <= bars
    assert not [tag for tag, attributes in page.tags if tag in ("script", "link") or "href" in attributes]
    scores = [read_summary(runs / f"2-topk-{seed}")["test_accuracy"] for seed in (0, 1)]
    assert f"{fmean(scores):.4f} ± {stdev(scores):.4f}" in page.texts
    assert all(f"{float(row['test_accuracy']):.4f}" in page.texts for row in read_rows(report.with_suffix(".csv")))


def test_the_charts_plot_the_means_over_seeds(runs, monkeypatch):
    monkeypatch.setattr(charts, "_svg", lambda axes: [line.get_xydata().tolist() for line in axes.lines])
    comparison = Comparison(read_runs([runs]))
    pair = [read_metrics(runs / f"2-topk-{seed}") for seed in (0, 1)]
    means = [[first["epoch"], fmean([first["loss"], second["loss"]])] for first, second in zip(*pair, strict=True)]
    assert means in charts.curves(comparison, "loss", "")

    def mean(setting, name):
        return fmean(read_summary(runs / f"{setting}-{seed}")[name] for seed in (0, 1))

    assert [[size, mean(f"{size}-dense", "epoch_seconds")] for size in (1, 2)] in charts.time_against_ranks(comparison)
    sent = fmean(line["bytes"]["gradients"] for lines in pair for line in lines)
    assert [[sent, mean("2-topk", "test_accuracy")]] in charts.score_against_bytes(
        comparison, "accuracy", ["gradients"], ""
    )


def test_names_from_users_stay_text(runs, report, tmp_path):
    names = ["=1+1", '"><img src=x onerror=alert(1)>', "$\\frac$ &amp; <b>"]
    for number, name in enumerate([*names, "bell\a\udcff"]):
        run = shutil.copytree(runs / f"2-topk-{number % 2}", tmp_path / "runs" / name)
        config, summary = json.loads((run / "config.json").read_text()), read_summary(run)
        (run / "config.json").write_text(json.dumps({**config, "reducer": name, "graph": name, name: "</dl><script>"}))
        summary["timing"][name] = {"seconds": {"mean": 1}}
        (run / "summary.json").write_text(json.dumps({**summary, "grid": name}))
    assert main([str(tmp_path / "runs"), "--out", str(tmp_path / "page.html"), "--title", "</title><script>"]) == 0
    page = Page(tmp_path / "page.html")
    assert {*names, "bell\\x07\\udcff", "</title><script>"} <= set(page.texts)
    for names_in in (lambda tags: {tag for tag, _ in tags}, lambda tags: {key for _, keys in tags for key in keys}):
        assert names_in(page.tags) <= names_in(Page(report).tags)
    cells = [cell for row in read_rows(tmp_path / "page.csv") for cell in (*row, *row.values())]
    assert "'=1+1" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


def test_unfinished_unscored_and_empty_runs_are_reported_as_such(ranks, usual, tmp_path):
    runs, page = tmp_path / "runs", tmp_path / "page.html"
    train_on(ranks, 1, runs / "empty", *usual, "--epochs", 0, "--eval-every", 0)
    assert main([str(runs), "--out", str(page)]) == 0
    assert not Page(page).images
    train_on(ranks, 1, runs / "extended", *usual, "--epochs", 2)
    attempt(ranks, 1, runs / "extended", *usual, "--resume", after={3: crash})
    attempt(ranks, 2, runs / "killed", *usual, after={1: crash})
    with (runs / "killed" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"epoch": 2, "lo')
    assert main([str(runs), "--out", str(page), "--overwrite"]) == 0
    rows = [
        [row[name] for name in ("status", "ranks", "epochs", "test_accuracy")]
        for row in read_rows(tmp_path / "page.csv")
    ]
    assert rows == [["finished", "1", "0", ""], ["unfinished", "1", "3", ""], ["unfinished", "2", "1", ""]]
    assert "Train with --timing to record it." in Page(page).texts


def copy_run(source, target, **changes):
    """`changes` gives new keys for config.json, run.json or summary.json, or None to leave the file out."""
    shutil.copytree(source, target)
    for name, keys in changes.items():
        path = target / f"{name}.json"
        if keys is None:
            path.unlink()
        else:
            path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return target


def grouped(*folders):
    return [[run.name for run in group.runs] for group in Comparison(read_runs(folders)).groups]


def test_no_path_shows_and_things_of_one_name_are_told_apart(runs, tmp_path):
    folders = []
    for number, owner in enumerate(("alice", "bob")):
        home = f"/home/{owner}/secret"
        paths = {
            "graph": None,
            "edges": [f"{home}/a.csv", f"{home}/b.csv"],
            "features": f"{home}/x.npy",
            "init_from": f"{home}, too/best/",
            "reducer": f"{home}/mine.py:Mine:table={home}/t.npy,bits=4/8",
            "delimiter": "/",
        }
        target = tmp_path / owner / "secret" / f"run{number}"
        folders.append(copy_run(runs / "1-dense-0", target, config=paths, run={"facts": {"fingerprint": str(number)}}))
    for chosen in (folders[:1], folders):
        assert main([*map(str, chosen), "--out", str(tmp_path / "page.html"), "--overwrite"]) == 0
        text = re.sub(r'src="[^"]*"', "", (tmp_path / "page.html").read_text()) + (tmp_path / "page.csv").read_text()
        assert not re.search(f"home|alice|bob|secret|{tmp_path.name}", text)
        assert "<dt>delimiter</dt> <dd>/</dd>" in text
    first, second = (
        [row[name] for name in ("graph", "init_from", "reducer")] for row in read_rows(tmp_path / "page.csv")
    )
    assert first == ["a.csv + b.csv", "best", "mine.py:Mine:table=t.npy,bits=4/8"]
    assert second == [f"{name} (2)" for name in first]


def test_runs_of_one_name_are_told_apart_by_their_parents(runs, tmp_path):
    folders = [copy_run(runs / "1-dense-0", tmp_path / name) for name in ("x/a/run", "y/b/run", "y/b/other")]
    assert [run.name for run in read_runs(folders)] == ["a/run", "b/run", "other"]


def test_a_seed_counts_once(runs, tmp_path):
    first, again = (copy_run(runs / "2-topk-0", tmp_path / name) for name in ("first", "again"))
    assert main([str(first), str(again), "--out", str(tmp_path / "one.html")]) == 0
    assert not re.search("ver seeds|±", Page(tmp_path / "one.html").text)

    other = runs / "2-topk-1"
    assert main([str(first), str(again), str(other), "--out", str(tmp_path / "three.html")]) == 0
    assert main([str(first), str(other), "--out", str(tmp_path / "two.html")]) == 0
    three, two = (Page(tmp_path / name) for name in ("three.html", "two.html"))
    assert [text for text in three.texts if "±" in text] == [text for text in two.texts if "±" in text]
    assert [keys for tag, keys in three.tags if tag == "img"] == [keys for tag, keys in two.tags if tag == "img"]
    assert len(read_rows(tmp_path / "three.csv")) == 3


@pytest.mark.parametrize(
    "changes",
    [
        {"run": {"facts": {"fingerprint": "other"}}},
        {"run": {"identity": {"reducer": "topk:k=1"}}},
        {"run": {"format_version": 0}},
        {"config": {"init_from": "/b/best"}},
        {"config": {"epochs": 9}},
        {"summary": {"device": "cuda"}},
        {"summary": None},
    ],
)
def test_runs_that_differ_in_more_than_their_seed_are_not_averaged(runs, tmp_path, changes):
    assert grouped(runs / "2-topk-0", runs / "2-topk-1") == [["2-topk-0", "2-topk-1"]]
    assert grouped(runs / "2-topk-0", copy_run(runs / "2-topk-1", tmp_path / "b", **changes)) == [["2-topk-0"], ["b"]]


def test_unfinished_runs_are_not_averaged(runs, tmp_path):
    folders = [copy_run(runs / f"2-topk-{seed}", tmp_path / str(seed), summary=None) for seed in (0, 1)]
    assert grouped(*folders) == [["0"], ["1"]]


def test_a_mean_takes_every_seed_or_is_not_shown(runs, tmp_path, monkeypatch):
    ended = {"epochs": 2, "stopped_early": True, "test_accuracy": None}
    metrics = copy_run(runs / "2-topk-1", tmp_path / "short", summary=ended) / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:2]))
    comparison = Comparison(read_runs([runs / "2-topk-0", metrics.parent]))
    assert comparison.groups[0].mean(lambda run: run.number("test_accuracy")) is None
    monkeypatch.setattr(charts, "_svg", lambda axes: [line.get_ydata().tolist() for line in axes.lines])
    long, short = read_losses(runs / "2-topk-0"), read_losses(metrics.parent)
    assert charts.curves(comparison, "loss", "") == [list(map(fmean, zip(long, short, strict=False))), long]


@pytest.mark.parametrize("name", ["page.html", "page.csv"])
def test_only_an_unchanged_report_is_replaced_unasked(runs, tmp_path, capsys, name):
    require_attributes(tmp_path)
    arguments = [str(copy_run(runs / "1-dense-0", tmp_path / "run")), "--out", str(tmp_path / "page.html")]
    assert main(arguments) == main(arguments) == 0
    with (tmp_path / name).open("a") as file:
        file.write("my notes")
    before = snapshot(tmp_path)
    assert main(arguments) == 2
    assert f"{name} exists and has changed since dgcn wrote it" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_damaged_lines_are_left_out_with_a_warning(runs, tmp_path, capsys):
    metrics = shutil.copytree(runs / "1-dense-0", tmp_path / "run") / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"epoch": 2', '"epoch": "2"') + '{"epoch": 5, "lo')
    assert list(read_runs([metrics.parent])[0].curve("loss")) == [1, 3, 4]
    assert capsys.readouterr().err == f"warning: {metrics} is damaged; leaving out line 2\n"


def test_each_run_is_shown_with_its_own_metric(ranks, usual, runs, tmp_path):
    summary = train_on(ranks, 1, tmp_path / "f1", *usual, "--metric", "macro_f1")
    assert main([str(tmp_path / "f1"), str(runs / "1-dense-0"), "--out", str(tmp_path / "page.html")]) == 0
    assert float(read_rows(tmp_path / "page.csv")[0]["test_macro_f1"]) == summary["test_macro_f1"]
    assert {"validation macro F1 by epoch", "validation accuracy by epoch"} <= set(Page(tmp_path / "page.html").images)


@pytest.mark.parametrize(
    ("files", "arguments", "cause"),
    [
        ({}, ["absent"], "absent is not a run: it does not exist"),
        ({"notes.txt": ""}, ["."], "is not a run, and holds none"),
        ({"summary.json": "{"}, ["."], "summary.json is damaged"),
        ({"summary.json": '{"format_version": 99}'}, ["."], "upgrade dgcn"),
        ({"summary.json": "{}"}, [".", "--out", "table.csv"], "ends in .html"),
        ({"summary.json": "{}", "report.csv": "id,label\n"}, ["."], "report.csv exists and is not marked"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch, capsys, files, arguments, cause):
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    before = snapshot(tmp_path)
    assert main(arguments) != 0
    assert cause in capsys.readouterr().err
    assert snapshot(tmp_path) == before
