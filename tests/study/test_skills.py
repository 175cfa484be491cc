"""`gtrxl skills`: a sweep of the shipped study, and its card."""

import math

import pandas as pd
import pytest

import gtrxl
from gtrxl import UsageError, viz
from gtrxl.cli import main
from gtrxl.study import Study, load_results
from gtrxl.study.card import STUDY
from gtrxl.study.curves import Measure
from tests.study.conftest import Inline, Pretend

TINY = {"core": {"kind": "none", "embed_dim": 8}, "optimizer.kind": "adam", "aux": {}}
TINY |= {"total_timesteps": 4096, "ppo": {"update_epochs": 1, "num_minibatches": 1}}


def test_it_trains_writes_the_card_and_goes_on(tmp_path, capsys):
    study, pool = {"base": TINY, "variants": {"=$a$ & <b>": {}}}, Inline()
    options = {"skills": "Cue", "sizes": ["small"], "executor": pool, "progress": False}
    gtrxl.skills(study, tmp_path, **options)
    card = gtrxl.skills(study, tmp_path, seeds=[0, 1], **options)
    assert [trial.seed for trial in pool.trials] == [0, 1]
    table = pd.read_csv(tmp_path / "skills.csv")
    assert list(table) == ["variant", "skill", "size", "seed", "score"]
    assert table.iloc[1].tolist()[:4] == ["'=$a$ & <b>", "cue", 14, 1]
    run = gtrxl.load(tmp_path / "trials" / card.results.rows[1]["run"])
    assert table["score"][1] == pytest.approx(Measure()(run.metrics))  # one question an episode
    assert (tmp_path / "skills.png").read_bytes().startswith(b"\x89PNG")
    assert f"{table['score'][0]:z.2f}, {table['score'][1]:z.2f}" in repr(card)

    flags = "--core.kind none --core.embed-dim 8 --optimizer.kind adam --seed 1"
    flags += " --aux.reward false --aux.rnd false"
    flags += " --total-timesteps 4096 --ppo.update-epochs 1 --ppo.num-minibatches 1"
    flags += f" --skills cue --sizes small --quiet --out {tmp_path}"
    assert main(["skills", *flags.split()]) == 0
    assert "none, core.embed_dim=8, optimizer.kind=adam" in capsys.readouterr().out
    assert [row["run"] for row in load_results(tmp_path).rows] == [card.results.rows[1]["run"]]


def test_a_study_is_laid_over_the_shipped_one(tmp_path):
    (tmp_path / "base.toml").write_text("core.num_layers = 1")
    (tmp_path / "study.toml").write_text(
        'include = "base.toml"\nseeds = [3]\ngrid."core.attention" = ["softmax", "sink"]\n'
        '[variants.a]\n[variants.b]\ncore.kind = "gtrxl+delta+gru"\nmatch_params = "a"'
    )
    pool, options = Pretend(), {"settings": {"ppo.gamma": 0.5}, "progress": False}
    card = gtrxl.skills(
        tmp_path / "study.toml", tmp_path / "out", skills=["lag"], executor=pool, **options
    )
    assert len(card.rows) == 12
    assert card.rows[-1]["variant"] == "b, core.attention=sink"
    config = pool.trials[-1].config
    assert (config.seed, config.core.num_layers, config.ppo.gamma) == (3, 1, 0.5)
    assert (config.core.memory_length, config.env.kwargs) == (320, {"n": 32})
    assert config.core.embed_dim < 64
    assert len(Study.from_file(STUDY).trials) == 18


@pytest.mark.parametrize(
    ("study", "labels"),
    [
        ({}, ["gtrxl+delta"]),
        ({"preset": "cue"}, ["gtrxl, preset=cue"]),
        (
            {"core": {"num_heads": 4, "remat": True}},
            ["gtrxl+delta, core.num_heads=4, core.remat=True"],
        ),
        ({"core": {"kind": "gru", "attention": "sink"}}, ["gru"]),
        ({"grid": {"core.kind": ["gru", "delta"]}}, ["gru", "delta"]),
    ],
)
def test_without_variants_a_row_says_what_was_set(tmp_path, study, labels):
    options = {"skills": "lag", "sizes": "small", "executor": Pretend(), "progress": False}
    assert [row["variant"] for row in gtrxl.skills(study, tmp_path, **options).rows] == labels


def test_a_file_of_the_users_is_not_overwritten(tmp_path):
    (tmp_path / "skills.md").write_text("my notes")
    with pytest.raises(UsageError, match=r"has a skills\.md that no sweep wrote"):
        gtrxl.skills({}, tmp_path)


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        ({}, {"skills": ["recall"]}, r"skills is \['recall'\]: expected some of lag, cue"),
        ({}, {"sizes": []}, "expected some of small, middle, large"),
        ({"core.kind": "delta+gtxl"}, {}, "'gtxl' is unknown"),
        (gtrxl.Config(), {}, "takes a dict of what to change"),
        ({"tasks": {"own": {}}}, {}, "can have none of its own"),
        ({"env.kwargs.n": 2}, {}, "env.kwargs.n .* the skills are the tasks"),
        ({"variants": {"a": {"env.id": "CartPole-v1"}}}, {}, "variant a .* changes the task"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, study, options, message):
    with pytest.raises(UsageError, match=message):
        gtrxl.skills(study, tmp_path / "out", executor=Pretend(), **options)
    assert not (tmp_path / "out").exists()


def test_the_picture_has_each_mean_and_hides_no_failure():
    rows = [("a", "lag", 8, 0, 1.0), ("a", "lag", 8, 1, 0.5), ("b", "lag", 8, 0, 1.0)]
    rows.append(("b", "lag", 8, 1, math.nan))
    figure = viz.plot_skills(
        pd.DataFrame(rows, columns=["variant", "skill", "size", "seed", "score"])
    )
    assert [text.get_text() for text in figure.axes[0].texts] == ["0.75", "n/a"]
