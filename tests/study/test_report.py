import csv
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gtrxl
from gtrxl.cli.studies import report_command
from gtrxl.errors import UsageError
from gtrxl.study import load_results, report, store
from gtrxl.study.curves import Measure
from gtrxl.study.reporting import figures
from gtrxl.study.reporting.groups import score_trials
from gtrxl.study.reporting.summary import Summary
from gtrxl.study.store import Ending
from tests.study.conftest import TINY

SEEDS = list(range(5))
VARIANTS = {"gtrxl": {}, "trxl": {"core.gate": "residual"}}


@pytest.fixture(autouse=True)
def no_figures_unless_asked(request, monkeypatch):
    """They take most of a report's time."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr(figures, "render", lambda name, groups: {f"{name}.png": bytes(24)})


@pytest.fixture
def drawn(monkeypatch):
    monkeypatch.setattr(figures, "DPI", 30)


def by_method(rows, key):
    return {row["method"]: row[key] for row in rows}


def test_the_summary_of_known_scores(fake_sweep, drawn, capsys):
    out = fake_sweep(
        {"seeds": SEEDS, "variants": VARIANTS},
        lambda t: {"gtrxl": [10, 20, 20, 20, 900], "trxl": [1, 2, 3, 10, 15]}[t.variant][t.seed],
    )
    assert report_command([str(out), "--baseline", "trxl", "--threshold", "10"]) == 0
    good, poor = pd.read_csv(out / "summary.csv").to_dict("records")
    assert (good["iqm"], poor["iqm"]) == (20, 5)
    assert (good["mean"], good["median"], poor["mean"], poor["median"]) == (194, 20, 6.2, 3)
    assert poor["iqm_low"] < 5 < poor["iqm_high"]
    assert good["improvement"] == pytest.approx(23.5 / 25)
    assert (good["reached"], good["steps_to_threshold"]) == (5, 500)
    assert good["seconds_to_threshold"] == 2.5
    assert poor["reached"] == 2
    assert np.isnan(poor["steps_to_threshold"])  # not the median of the lucky two
    assert (good["num_params"], good["steps_per_second"], good["too_few"]) == (1234, 200, False)
    assert "0.94 [" in capsys.readouterr().out
    for name in ("curves", "scores"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    page = (out / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+):?', page)) == {"data"}


def test_failed_and_unfinished_trials_are_counted(fake_sweep, drawn):
    outcomes = [
        7,
        Ending("failed", diverged=True, error="the loss is <nan>"),
        Ending("failed", error="killed"),
        Ending("done"),
        Ending(),
    ]
    out = fake_sweep(
        {"seeds": SEEDS, "variants": VARIANTS},
        lambda t: outcomes[t.seed if t.variant == "gtrxl" else 1],
    )
    made = report(load_results(out), threshold=1)
    some, none = made.rows
    keys = ["trials", "done", "failed", "pending", "divergence_rate", "too_few", "iqm", "reached"]
    halfway = pytest.approx((7 + 0.7) / 2)  # the diverged one counts as the first tenth of the 7
    assert [some[key] for key in keys] == [5, 2, 2, 1, 0.25, True, halfway, 1]
    assert none["divergence_rate"] == 1
    assert np.isnan(some["iqm_low"])
    assert none["iqm"] == pytest.approx(0.7)
    assert none["improvement"] == 0.25  # it ties with the one that diverged, and loses to the 7
    for words in ("7 of 10 trials failed", "1 of 10 trials have not", "no score", "Too few seeds"):
        for name in ("report.html", "summary.md", "summary.tex"):
            assert words in made.paths[name].read_text()
    assert "the loss is &lt;nan&gt;" in made._repr_html_()


@pytest.mark.parametrize("minimize", [False, True])
def test_a_diverged_seed_ranks_last(fake_sweep, minimize):
    def score(trial):
        if trial.variant == "gtrxl":
            return 0
        return Ending("failed", diverged=True) if trial.seed < 5 else -1 if minimize else 1

    grid = {"env.kwargs.level": [1, 2]}
    out = fake_sweep({"seeds": range(10), "variants": VARIANTS, "grid": grid}, score)
    made = report(out, minimize=minimize)
    for row in (made.rows[1], made.overall[1]):
        assert row["improvement_low"] < row["improvement"] == 0.5 < row["improvement_high"]
    assert by_method(made.overall, "iqm") == {"gtrxl": 0, "trxl": 0.5}


def test_law_11_diverging_earns_no_score(fake_sweep, monkeypatch):
    def score(trial):
        if trial.variant == "gtrxl":
            return 60
        return 100 if trial.seed < 2 else Ending("failed", diverged=True)

    shown = []
    monkeypatch.setattr(
        figures, "render", lambda n, groups: shown.append(groups) or {f"{n}.png": b""}
    )
    made = report(fake_sweep({"seeds": SEEDS, "variants": VARIANTS}, score))
    steady, wild = made.rows
    assert (wild["median"], wild["mean"]) == (6, pytest.approx((2 * 100 + 3 * 6) / 5))
    assert wild["iqm"] < steady["iqm"] == 60
    assert shown[0][1].curves()[1][-1].tolist() == [100, 100, 6, 6, 6]
    assert shown[0][1].diverged().tolist() == [False, False, True, True, True]


def test_a_method_whose_every_seed_diverged_has_a_curve(fake_sweep):
    ends = {"gtrxl": 60, "trxl": Ending("failed", diverged=True)}
    results = load_results(fake_sweep({"variants": VARIANTS}, lambda trial: ends[trial.variant]))
    groups = Summary(score_trials(results, Measure()), Measure(), None, None).groups
    steps, values = groups[1].curves(groups)
    assert (steps[-1], set(values.flat)) == (1000, {6})


def test_a_run_whose_last_episodes_do_not_end_is_scored_and_the_report_says_so(fake_sweep):
    out = fake_sweep({}, lambda trial: 10)
    [folder] = (out / "trials").iterdir()
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rows[-1] |= {"charts/episodes": 0, "charts/episodic_return": None}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    store.write_record(folder / store.ENDING, Ending("done", steps=1000))
    made = report(out)
    assert load_results(out).rows[0]["final_return"] == made.rows[0]["iqm"] == 9
    assert "no episode ended in the last window" in made.notes[0]


@pytest.mark.parametrize(("seeds", "kind"), [(3, "range"), (5, "range"), (6, "95% bootstrap")])
def test_an_interval_is_called_what_it_is(fake_sweep, seeds, kind):
    made = report(fake_sweep({"seeds": range(seeds), "variants": VARIANTS}, lambda t: t.seed))
    row = made.rows[0]
    assert row["interval"] == kind
    assert ((row["iqm_low"], row["iqm_high"]) == (0, seeds - 1)) == (kind == "range")
    for text in (repr(made), made._repr_html_(), made.paths["summary.tex"].read_text()):
        assert ("their range" in text) == ("95%" not in text) == (kind == "range")


def test_any_metric_in_its_last_or_best_window(fake_sweep, tmp_path):
    out = fake_sweep({"variants": VARIANTS}, lambda t: 100 if t.variant == "gtrxl" else 50)
    final = report(out, metric="info/success", window=200)
    assert by_method(final.rows, "mean") == pytest.approx({"gtrxl": 0.05, "trxl": 0.025})
    assert "Final info/success" in repr(final)
    flags = ["--metric", "info/success", "--score", "best", "--out", str(tmp_path / "best")]
    assert report_command([str(out), *flags]) == 0
    assert pd.read_csv(tmp_path / "best" / "summary.csv").iqm.tolist() == pytest.approx([0.9, 0.45])


@pytest.mark.parametrize(("minimize", "bold"), [(False, [3, 0, 3, 3]), (True, [0, 3, 3, 3])])
def test_latex_marks_the_best_in_each_environment(fake_sweep, minimize, bold):
    def score(trial):
        return 1 + (trial.variant == "gtrxl" and trial.config.env.kwargs["level"] == 1)

    out = fake_sweep({"variants": VARIANTS, "grid": {"env.kwargs.level": [1, 2]}}, score)
    lines = report(out, minimize=minimize).paths["summary.tex"].read_text().splitlines()
    assert [line.count(r"\textbf{") for line in lines if line.startswith("CartPole")] == bold


def test_run_folders_are_grouped_by_what_differs(fake_sweep, tmp_path):
    variants = {"gtrxl": {}, "lstm": {"core.kind": "lstm"}}
    study = {"seeds": [0, 1], "variants": variants, "grid": {"core.memory_length": [8, 16]}}
    study["base"] = {
        "preset": "paper",
        "env.id": "A-v0",
        "total_timesteps": 1000,
        "rollout.num_envs": 5,
    }
    out = fake_sweep(study, lambda t: t.config.core.memory_length + t.seed)
    runs = (out / "trials").rename(tmp_path / "runs")
    expected = {"kind=gtrxl, memory_length=8": 8.5, "kind=gtrxl, memory_length=16": 16.5}
    assert by_method(report(runs).rows, "mean") == expected | {"kind=lstm": 320.5}

    ours, theirs = sorted(runs.glob("gtrxl*")), sorted(runs.glob("lstm*"))
    assert report_command([*map(str, ours), str(ours[0])]) == 0
    rows = pd.read_csv(runs / "report" / "summary.csv").to_dict("records")
    assert by_method(rows, "iqm") == {"memory_length=8": 8.5, "memory_length=16": 16.5}
    named = report({"old": theirs, "new": ours[0]}, metric="info/success", score="best")
    assert by_method(named.rows, "improvement")["new"] == 0

    copy = shutil.copytree(theirs[0], tmp_path / "copy")
    assert report([theirs[0], copy]).rows[0]["trials"] == 1
    (file := copy / "metrics.jsonl").write_text(file.read_text().replace(": 0.5}", ": 0.4}"))
    with pytest.warns(UserWarning, match="copy is left out.*the same settings and seed"):
        assert report([theirs[0], copy]).rows[0]["trials"] == 1


@pytest.fixture
def plain_runs(fake_sweep, tmp_path):
    """Finished runs of one config, of ten updates, each with these entries in its history."""

    def write(*histories, **settings):
        base = {"env.id": "A-v0", "total_timesteps": 1000, "rollout.num_envs": 1}
        base |= {"rollout.num_steps": 100} | settings
        out = fake_sweep({"seeds": range(len(histories)), "base": base}, lambda t: 10 + t.seed)
        runs = sorted((out / "trials").rename(tmp_path / "runs").iterdir())
        for run, entries in zip(runs, histories, strict=True):
            start = {"from_update": 0, "env": {"id": "A-v0"}}
            lines = [json.dumps(start | entry) + "\n" for entry in entries]
            (run / "history.jsonl").write_text("".join(lines))
        return runs

    return write


def own(part, name, code):
    return {"own_parts": {part: name}, "own_code": {part: code}}


def test_law_11_runs_are_pooled_only_if_all_but_the_seed_is_the_same(plain_runs):
    maze, other_maze = own("env", "maze", "a" * 12), own("env", "maze", "b" * 12)
    runs = plain_runs(
        [maze],
        [maze, maze | {"from_update": 4}],
        [other_maze],
        [{"own_parts": {"env": "older"}}],
        [{}],
        [own("optimizer", "sgd", "c")],
        [{"env": {"id": "B-v0"}}, {"from_update": 5}],
    )
    made = report(runs, score="best", minimize=True)
    found = [(row["env"], re.sub(r" #\w+", "", row["method"]), row["mean"]) for row in made.rows]
    assert found == [
        ("maze #aaaaaa", "runs", pytest.approx(1.05)),
        ("maze #bbbbbb", "runs", pytest.approx(1.2)),
        ("older", "runs", pytest.approx(1.3)),
        ("A-v0", "runs", pytest.approx(1.4)),
        ("A-v0", "optimizer=sgd", pytest.approx(1.5)),
        ("A-v0", "after=B-v0 until update 5", pytest.approx(9.6)),  # none of B's returns
    ]


@pytest.mark.parametrize(
    ("key", "name", "labels"),
    [
        ("core.gate", "mine:Gate", "A-v0 gate=mine:Gate #{}"),
        ("init_from", "/absent/source", "A-v0 init_from=/absent/source #{}"),
        ("env.id", "mine:Maze", "mine:Maze #{} runs"),
        ("env.id", "Registered-v0", "Registered-v0 #{} runs"),
    ],
)
def test_law_11_runs_of_other_code_or_first_weights_are_not_pooled(plain_runs, key, name, labels):
    def entry(code, logger="x", **more):
        return {"own_code": {key: code * 12, "loggers[0]": logger}} | more

    resumed = [entry("a", logger="y"), entry("a", logger="z", from_update=4)]
    settings = {key: name, "loggers": ["mine:Logger"]}
    runs = plain_runs([entry("a")], resumed, [entry("b")], **settings)
    found = {f"{row['env']} {row['method']}": row["mean"] for row in report(runs).rows}
    assert found == {labels.format("a" * 6): 10.5, labels.format("b" * 6): 12}
    assert "#" not in repr(report(runs[:2]))


def test_returns_over_different_numbers_of_episodes_are_not_compared(fake_sweep):
    variants = {"one": {}, "five": {"env.episodes_per_task": 5}}
    made = report(fake_sweep({"variants": variants}, lambda trial: 1))
    assert [(row["env"], row["baseline"]) for row in made.rows] == [
        ("CartPole-v1", None),
        ("CartPole-v1 (episodes_per_task=5)", None),
    ]


def test_evaluations_by_different_protocols_are_not_compared(fake_sweep):
    variants = {"greedy": {}, "sampled": {"eval.deterministic": False}}
    out = fake_sweep({"variants": variants}, lambda trial: 1)
    assert report(out).rows[1]["baseline"] == "greedy"
    row = report(out, metric="eval/episodic_return").rows[1]
    assert (row["env"], row["baseline"]) == ("CartPole-v1, eval.deterministic=False", None)


def test_runs_are_reported_with_or_without_a_folder_and_one_that_diverged_says_so(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    unsaved = gtrxl.train(TINY, progress=False)
    with pytest.raises(gtrxl.DivergedError):
        gtrxl.train(TINY | {"ppo.learning_rate": 1e30}, "wild", progress=False)
    made = report({"tame": [unsaved, unsaved.save("saved")], "wild": "wild"})
    counts = [(row["done"], row["diverged"], row["pending"]) for row in made.rows]
    assert counts == [(1, 0, 0), (0, 1, 0)]
    assert made.rows[0]["mean"] == unsaved.final_return
    assert made.paths["summary.csv"] == tmp_path / "report" / "summary.csv"


def test_run_folders_give_what_their_sweep_recorded(tmp_path):
    released = Path(__file__).parents[1] / "formats" / "study_v1" / "out"
    swept, plain = (report(dir, out=tmp_path).rows for dir in (released, released / "trials"))
    for key in ("iqm", "num_params", "steps_per_second", "done"):
        assert sorted(row[key] for row in plain) == pytest.approx(sorted(r[key] for r in swept))


def test_environments_are_never_pooled(fake_sweep):
    def score(trial):
        return (1 + (trial.variant == "trxl")) * trial.config.env.kwargs["scale"]

    grid = {"env.kwargs.scale": [1, 1000]}
    made = report(fake_sweep({"seeds": SEEDS, "variants": VARIANTS, "grid": grid}, score))
    assert [row["iqm"] for row in made.rows] == [1, 2, 1000, 2000]
    assert by_method(made.overall, "iqm") == {"gtrxl": 0, "trxl": 1}
    assert made.overall[1]["improvement"] == 1
    assert len(pd.read_csv(made.paths["overall.csv"])) == 2


def test_tasks_are_reported_apart_and_by_name(fake_sweep):
    tasks = {"brief": {"total_timesteps": 1}, "long": {"total_timesteps": 2}}
    out = fake_sweep({"tasks": tasks, "variants": VARIANTS}, lambda t: t.config.total_timesteps)
    assert [row["task"] for row in load_results(out).rows] == ["brief", "long"] * 2
    assert [(r["env"], r["iqm"]) for r in report(out).rows] == [("brief", 1)] * 2 + [
        ("long", 2)
    ] * 2


def test_a_variant_in_another_environment_is_not_compared(fake_sweep):
    variants = {"here": {}, "there": {"env.id": "Acrobot-v1"}}
    made = report(fake_sweep({"variants": variants}, lambda trial: 1))
    assert by_method(made.rows, "baseline") == {"here": None, "there": None}
    assert made.overall == []
    assert "not compared" in made.notes[-1]


@pytest.mark.parametrize(
    ("baseline", "rivals"),
    [
        (None, [None, None, "gtrxl, memory_length=8", "gtrxl, memory_length=32", None]),
        ("lstm", ["lstm"] * 4 + [None]),
        ("gtrxl, memory_length=8", [None] + ["gtrxl, memory_length=8"] * 4),
    ],
)
def test_the_baseline_is_matched_by_grid_values(fake_sweep, baseline, rivals):
    variants = VARIANTS | {"lstm": {"core.kind": "lstm"}}
    out = fake_sweep({"variants": variants, "grid": {"core.memory_length": [8, 32]}}, lambda t: 1)
    assert [row["baseline"] for row in report(out, baseline=baseline).rows] == rivals


def test_seeds_of_one_random_sample_count_once(fake_sweep, drawn):
    search = {"samples": 2, "ppo.gamma": {"uniform": [0.9, 1]}}
    made = report(fake_sweep({"seeds": SEEDS, "random": search}, lambda t: 10 * t.sample + t.seed))
    [row] = made.rows
    assert (row["trials"], row["iqm"], row["too_few"]) == (10, 7, True)
    assert made.paths["samples.pdf"].is_file()


def test_names_stay_text_in_every_format(fake_sweep, drawn):
    name = r"=<script>a|b & $\bad{_%$"
    made = report(
        fake_sweep(
            {"variants": {name: {"env.id": "$_$"}, "[x]": {"env.id": "$_$"}}}, lambda trial: -1
        )
    )
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(made.paths["report.html"].read_text())
    assert "script" not in tags
    assert {name, "[x]"} <= set(texts)
    assert "\n{}[x] & " in made.paths["summary.tex"].read_text()
    [row, _] = csv.DictReader(made.paths["summary.csv"].read_text().splitlines())
    assert (row["variant"], row["iqm"]) == (f"'{name}", "-1.0")
    assert r"| =\<script\>a\|b \& \$\\bad{\_%\$ |" in made.paths["summary.md"].read_text()
    assert r"b \& \$\textbackslash{}bad\{\_\%\$ & " in made.paths["summary.tex"].read_text()


def test_pandas_takes_the_rows_as_they_are(fake_sweep):
    grid = {"encoder.hidden_dims": [[8], [8, 8]]}
    results = load_results(fake_sweep({"seeds": [0, 1], "grid": grid}, lambda t: 10 + t.seed))
    means = results.to_frame().groupby("encoder.hidden_dims").final_return.mean()
    assert means.to_dict() == {"[8]": 10.5, "[8, 8]": 10.5}
    curves = pd.DataFrame(results.curves())
    assert len(curves) == 40
    assert curves.groupby("seed")["charts/episodic_return"].max().tolist() == [10, 11]
    assert report(results).to_frame().mean(numeric_only=True)["iqm"] == 10.5
    assert results._repr_html_().count("<tr>") == 5


def test_mistakes_are_named(fake_sweep, tmp_path):
    with pytest.raises(UsageError, match="not a sweep's folder"):
        report(tmp_path)
    out = fake_sweep({"variants": VARIANTS}, lambda trial: 1)
    with pytest.raises(UsageError, match="expected 'gtrxl' or 'trxl'"):
        report(out, baseline="lstm")
    before = set(tmp_path.rglob("*"))
    for options, message in [
        ({"threshold": np.nan}, "finite"),
        ({"metric": "success"}, "no run has logged 'success'. They have .*info/success"),
        ({"score": "last"}, "expected 'final' or 'best'"),
        ({"window": 0}, "window is .*0.*greater than or equal to 1"),
    ]:
        with pytest.raises(UsageError, match=message):
            report(out, **options)
    for folders, message in [([], "no run folders"), ([out, out], "alone"), (3, "path of a")]:
        with pytest.raises(UsageError, match=message):
            report(folders)
    assert set(tmp_path.rglob("*")) == before
    for text, message in [(json.dumps({"format": 3}), "has format 3"), ("{", "damaged")]:
        (out / "sweep.json").write_text(text)
        with pytest.raises(UsageError, match=message):
            report(out)
