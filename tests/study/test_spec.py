import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from gtrxl import Config, Trainer
from gtrxl.errors import UsageError
from gtrxl.formats.studies import VERSION
from gtrxl.study import Study
from gtrxl.study.widths import Widths

BASE = {"env.id": "CartPole-v1"}


def trials(**sections):
    return Study.from_dict({"base": BASE} | sections).trials


@pytest.mark.filterwarnings("ignore:these trials are untuned")
def test_the_documented_studies_expand_as_the_docs_say(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "studies.md").read_text(encoding="utf-8")
    studies = []
    for text in re.findall(r"```toml\n(.*?)```", page, re.DOTALL):
        (tmp_path / "study.toml").write_text(text)
        studies.append(Study.from_file(tmp_path / "study.toml"))
    assert [len(study.trials) for study in studies] == [25, 21, 50, 10]


def test_variants_cross_with_the_grid_and_the_seeds():
    found = trials(
        seeds=[3, 4],
        grid={"core": {"memory-length": [8, "32"]}},
        variants={"gated": {"core.gate": "gru"}, "plain": {"core": {"gate": "residual"}}},
    )
    assert [(t.variant, t.config.core.gate, t.settings, t.config.seed) for t in found] == [
        (variant, gate, {"core.memory_length": length}, seed)
        for variant, gate in [("gated", "gru"), ("plain", "residual")]
        for length in (8, 32)
        for seed in (3, 4)
    ]
    assert len({trial.name for trial in found}) == 8


def test_numpy_values_make_a_grid():
    found = trials(seeds=np.arange(2), grid={"ppo.learning_rate": np.logspace(-3, -2, 2)})
    assert [t.config.ppo.learning_rate for t in found] == pytest.approx([1e-3, 1e-3, 1e-2, 1e-2])


def test_keys_that_a_core_ignores_make_no_more_runs():
    variants = {"a": {"core.kind": "lstm"}, "b": {"core": {"kind": "lstm", "gate": "input"}}}
    a, b = trials(grid={"core.memory_length": [8, 32]}, variants=variants)
    assert (a.variant, b.variant, a.settings, a.name) == ("a", "b", {}, b.name)


def test_arguments_reach_only_the_part_that_they_were_meant_for():
    base = {"env": {"id": "A-v0", "kwargs": {"n": 1}}, "core": {"kind": "a:B", "kwargs": {"k": 2}}}
    variants = {
        "same": {"env.id": "A-v0", "env.kwargs.m": 3},
        "other env": {"env.id": "B-v0", "env.kwargs.m": 3},
        "other core": {"core.kind": "lstm"},
        "cleared": {"env.kwargs": {}, "core": {"kwargs": {}}},
    }
    found = trials(base=base, variants=variants)
    assert [(t.config.env.kwargs, t.config.core.kwargs) for t in found] == [
        ({"n": 1, "m": 3}, {"k": 2}),
        ({"m": 3}, {"k": 2}),
        ({"n": 1}, {}),
        ({}, {}),
    ]
    by_grid = trials(base=base, grid={"env.id": ["A-v0", "B-v0"]})
    assert [t.config.env.kwargs for t in by_grid] == [{"n": 1}, {}]


def test_a_variants_preset_replaces_that_of_base_and_overrides_its_keys():
    base = BASE | {"preset": "cue", "core.memory_length": 5, "ppo.vf_coef": 0.3}
    [trial] = trials(base=base, variants={"v": {"preset": "paper", "rollout.num_envs": 2}})
    expected = BASE | {"preset": "paper", "ppo.vf_coef": 0.3, "rollout.num_envs": 2}
    assert trial.config == Config.from_dict(expected)
    assert trial.config.core.memory_length == 32


def test_a_loss_is_as_the_section_above_says():
    paper, on = {"preset": "paper"}, {"aux.reward.weight": 1}
    [above] = trials(base=BASE | paper, variants={"v": on})
    [below] = trials(base=BASE | on, variants={"v": paper})
    assert (list(above.config.aux), list(below.config.aux)) == (["reward"], [])


def test_samples_that_a_core_ignores_are_one_trial():
    search = {"samples": 9, "core.gate_bias": {"uniform": [0, 3]}}
    found = trials(random=search, variants={"gtrxl": {}, "lstm": {"core.kind": "lstm"}})
    assert [trial.variant for trial in found] == ["gtrxl"] * 9 + ["lstm"]


def test_a_trial_keeps_its_folder_until_its_config_changes():
    [first] = trials()
    assert trials(seeds=[0, 1], grid={"ppo.gamma": [0.99, 0.9]})[0].name == first.name
    assert trials(base=BASE | {"ppo.gamma": 0.9})[0].name != first.name


def test_names_cannot_steer_folders():
    names = ["../../up", "C:\\x", "注意", "A", "a", "CON"]
    found = trials(variants={name: {"total_timesteps": i + 1} for i, name in enumerate(names)})
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]+", trial.name) for trial in found)
    assert len({trial.name for trial in found}) == len(names)


def test_random_search_follows_its_ranges_and_can_be_extended():
    search = {
        "ppo.learning_rate": {"log_uniform": [1e-5, 1e-1]},
        "ppo": {"gamma": {"uniform": [0.5, 1]}},
        "env.kwargs.N": {"choice": [1, 2]},
    }
    found = trials(random=search | {"samples": 200})
    rates = np.log10([trial.config.ppo.learning_rate for trial in found])
    gammas = [trial.config.ppo.gamma for trial in found]
    assert np.quantile(rates, [0, 0.5, 1]) == pytest.approx([-5, -3, -1], abs=0.4)
    assert np.quantile(gammas, [0, 0.5, 1]) == pytest.approx([0.5, 0.75, 1], abs=0.05)
    assert abs(np.corrcoef(rates, gammas)[0, 1]) < 0.2
    assert {trial.config.env.kwargs["N"] for trial in found} == {1, 2}
    assert trials(random=search | {"samples": "3"}) == found[:3]
    assert trials(random=search | {"samples": 3, "seed": 1}) != found[:3]


def search(**ranges):
    return {"random": {"samples": 2, "ppo": ranges}}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"total_timesteps": 5}, "go under base"),
        ({"base": {}}, "env.id is not set"),
        ({"seeds": 3}, "seeds is 3: expected a list"),
        ({"seeds": [1, 1]}, "lists 1 twice"),
        ({"seeds": [-1]}, "seed is -1"),
        ({"seeds": [0], "base": BASE | {"seed": 1}}, "both set"),
        ({"grid": {"seed": [1]}}, "seed is set by both seeds and grid"),
        ({"grid": {"ppo.gamma": []}}, "grid.ppo.gamma is []"),
        ({"grid": {"core.gate": "gru"}}, "expected a list"),
        ({"grid": {"ppo.gamma": [0.9, 2]}}, "ppo.gamma=2: ppo.gamma is 2"),
        ({"grid": {"ppo.gama": [0.9]}}, "Did you mean ppo.gamma"),
        ({"grid": {"ppo.gamma": [1]}, "variants": {"v": {"ppo": {"gamma": 0}}}}, "v and grid"),
        ({"grid": {"ppo.gamma": [1]}} | search(gamma={"choice": [1]}), "grid and random"),
        ({"include": "absent.toml"}, "cannot read absent.toml"),
        ({"base": {"include": 3}}, "expected the path of a file"),
        ({"tasks": ["A-v0"]}, "tasks is ['A-v0']: expected a table"),
        ({"tasks": {"t": {"seed": 1}}}, "both seeds and task t"),
        ({"tasks": {"t": {"ppo.gamma": 2}}}, "variant base on task t: ppo.gamma is 2"),
        ({"tasks": {"t": {}}, "variants": {"v": {"tasks": ["u"]}}}, "task 'u'; the study has 't'"),
        ({"tasks": {"t": {}}, "variants": {"v": {"tasks": []}}}, "one value or more"),
        ({"variants": {"v": {"match_params": "v"}}}, "a variant with a width of its own"),
        ({"variants": {"u": {}, "v": {"match_params": "u", "core.embed_dim": 8}}}, "sets both"),
        ({"variants": ["a"]}, "expected a table"),
        ({"variants": {False: {}}}, "in quotes"),
        ({"random": {"samples": True, "ppo.gamma": {"choice": [1]}}}, "samples is True"),
        ({"random": {"ppo.gamma": {"choice": [1]}}}, "random.samples"),
        (search(gamma=[0.9, 1]), "uniform = [low, high]"),
        (search(gamma={"uniform": [1, 0]}), "lowest first"),
        (search(gamma={"log_uniform": [0, 1]}), "positive"),
        ({"seeds": range(10**18)}, "10,000"),
        ({"grid": {f"env.kwargs.k{i}": list(range(10)) for i in range(30)}}, "10,000"),
    ],
)
def test_mistakes_are_named(sections, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        trials(**sections)


def test_importing_loads_neither_jax_nor_matplotlib():
    code = "import sys, gtrxl.cli.studies; print({'jax', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


TASKS = {
    "short": {"env.kwargs.n": 1, "total_timesteps": 10, "core.memory_length": 1},
    "long": {"env": {"id": "B-v0"}, "total_timesteps": 20, "core.memory_length": 2},
}


def test_each_task_has_its_own_arguments_and_budget():
    variants = {
        "all": {},
        "some": {"core.memory_length": 0, "tasks": ["long"]},
        "each": {"core.memory_length": 7, "tasks": {"short": {"core.memory_length": 9}}},
    }
    found = trials(base=BASE | {"env.kwargs.m": 5}, tasks=TASKS, variants=variants)
    assert [
        (
            t.variant,
            t.task,
            t.config.env.kwargs,
            t.config.total_timesteps,
            t.config.core.memory_length,
        )
        for t in found
    ] == [
        ("all", "short", {"m": 5, "n": 1}, 10, 1),
        ("all", "long", {}, 20, 2),
        ("some", "long", {}, 20, 0),
        ("each", "short", {"m": 5, "n": 1}, 10, 9),
    ]


def test_an_included_config_lies_beneath_the_table_that_names_it(tmp_path):
    config = Config.from_dict(BASE | {"seed": 9, "preset": "cue", "ppo.clip_coef": 0.3})
    (file := tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    own, expected = {"ppo.gamma": 0.7}, {"seed": 1, "ppo.gamma": 0.7, "ppo.clip_coef": 0.1}
    for sections in [
        {"include": file, "base": own},
        {"base": {"include": file} | own},
        {"tasks": {"t": {"include": file} | own}},
        {"variants": {"v": {"include": file} | own}},
    ]:
        [trial] = Study.from_dict(
            sections | {"seeds": [1], "grid": {"ppo.clip_coef": [0.1]}}
        ).trials
        assert trial.config == config.updated(expected)


def test_a_study_extends_the_one_that_it_includes(tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common" / "config.yaml").write_text("env.id: A-v0\nppo.gamma: 0.5")
    (first := tmp_path / "common" / "first.toml").write_text(
        "seeds = [1, 2]\nbase.include = 'config.yaml'\n[variants.a]"
    )
    (second := tmp_path / "second.toml").write_text(
        "include = 'common/first.toml'\nseeds = [3]\nbase.env.id = 'B-v0'\nvariants.b.ppo.gamma = 1"
    )
    found = Study.from_file(second).trials
    assert [(t.variant, t.seed, t.config.env.id, t.config.ppo.gamma) for t in found] == [
        ("a", 3, "B-v0", 0.5),
        ("b", 3, "B-v0", 1),
    ]
    first.write_text("include = '../second.toml'\n[variants.a]")
    with pytest.raises(UsageError, match=r"second\.toml includes itself"):
        Study.from_file(second)


def test_a_variant_takes_the_width_that_matches_anothers_size():
    base = {"env.id": "gtrxl/RepeatAfterMe-v0", "core": {"num_layers": 1, "embed_dim": 8}}
    base |= {"encoder.hidden_dims": [], "actor_critic.hidden_dims": []}
    variants = {"gtrxl": {}, "none": {"core.kind": "none", "match_params": "gtrxl"}}
    grid = {"core.mlp_dim": [4, 32], "core.memory_length": [2, 3]}
    small, _, large, _, *matched = trials(base=base, variants=variants, grid=grid)
    assert [trial.settings for trial in matched] == [{"core.mlp_dim": 4}, {"core.mlp_dim": 32}]
    for theirs, ours in zip((small, large), matched, strict=True):
        leaves = jax.tree.leaves(Trainer(theirs.config).model.shapes["params"])
        per_unit = 2 + 1 + 2 + 1  # the encoder's two inputs and bias, two logits and the value
        assert ours.config.core.embed_dim == round((sum(x.size for x in leaves) - 3) / per_unit)


def test_sizes_are_matched_as_training_counts_them():
    base = {"env.id": "gtrxl/Bandit-v0", "env.episodes_per_task": 3, "core.kind": "none"}
    config = trials(base=base)[0].config
    leaves = jax.tree.leaves(Trainer(config).model.shapes["params"])
    assert Widths(VERSION).count(config) == sum(x.size for x in leaves)


def test_a_size_that_no_width_comes_near_gets_a_notice():
    variants = {
        "none": {"core": {"kind": "none", "embed_dim": 1}},
        "gtrxl": {"match_params": "none"},
    }
    base = BASE | {"encoder.hidden_dims": [], "actor_critic.hidden_dims": [], "core.embed_dim": 4}
    with pytest.warns(UserWarning, match="asks for 11 parameters"):
        assert trials(base=base, variants=variants)[1].config.core.embed_dim == 4
