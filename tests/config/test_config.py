"""Configs as people write them, and their mistakes."""

import json
import re
from functools import partial
from pathlib import Path

import optax
import pytest

import gtrxl
from gtrxl import Config, UsageError
from gtrxl.agents.build import build_core
from gtrxl.config.files import overlay, parse_value
from gtrxl.config.mistakes import FOREIGN_KEYS
from gtrxl.config.names import label_of
from gtrxl.config.presets import PRESETS
from gtrxl.config.section import fields

CLEAN = Config.from_dict(
    {
        "total_timesteps": 1_000_000,
        "env": {"id": "My-Env-v0", "kwargs": {"Max-Speed": 0.001}},
        "core": {"gate": "gru", "kind": "none", "memory_length": 64},
        "ppo": {"learning_rate": 0.0003, "anneal_lr": False},
    }
)
FILES = {
    "a.yaml": "total-timesteps: 1e6\nenv: {id: My-Env-v0, kwargs: {Max-Speed: 1e-3}}\ninputs:\n"
    "core:\n  gate: GRU\n  kind: None\n  memory-length: 64\nppo.learning_rate: 3e-4\n"
    "ppo.anneal_lr: off\n",
    "b.TOML": 'total_timesteps = 1e6\nenv.id = "My-Env-v0"\nenv.kwargs.Max-Speed = 1e-3\n[Core]\n'
    'kind = "None"\ngate = "gru"\nmemory-length = "64"\n'
    "[ppo]\nlearning_rate = 3e-4\nanneal_lr = false\n",
    "c.json": json.dumps(CLEAN.to_dict(), indent=1),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", "\r\n").encode(encoding))
    assert Config.from_file(tmp_path / name) == CLEAN


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("big.toml", "#" * 300_000, "larger than the limit of 256 KiB"),
        ("deep.json", "[" * 100_000, "nested deeper than the limit of 16"),
        ("deep.yaml", "[" * 100_000, "nested deeper"),
        ("deep.toml", "a" + ".a" * 30 + " = 1", "nested deeper"),
        ("key.toml", "a." * 120_000 + "a = 1", "nested deeper"),
        ("table.toml", "[" + '"a" . ' * 40_000 + "a]", "nested deeper"),
        ("key.json", '{"' + "a." * 120_000 + 'a": 1}', "nested deeper"),
        ("text.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a,' * 999}]", "limit of 16,777,216 char"),
        ("wide.toml", f"[{'a' * 99_999}]" + "".join(f"\n{i}=1" for i in range(999)), "16,777,216"),
        ("loop.yaml", "a: &a [*a]", "nested deeper"),
        ("bomb.yaml", BOMB, "100,000 values"),
        ("twice.yaml", "seed: 1\nseed: 2", "seed is set twice"),
        ("twice.json", '{"core.gate": "gru", "core": {"gate": "input"}}', "core.gate is set twice"),
        ("code.yaml", "seed: !!python/name:os.getpid", "could not determine a constructor"),
        ("list.yaml", "- 1", "table of settings"),
        ("broken.toml", "seed = ", "broken.toml"),
        ("config.ini", "", "must end in .toml"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        Config.from_file(tmp_path / name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"core": {"memory_lenght": 3}}, "Did you mean core.memory_length?"),
        ({"learning_rate": 1}, "Did you mean ppo.learning_rate?"),
        ({"model": {"attention_dim": 8}}, "RLlib's name; here it is core.embed_dim"),
        ({"core.gate": "lstm"}, "core.gate is 'lstm': expected residual, input"),
        ({"core.kind": "rnn"}, "core.kind is 'rnn': expected gtrxl, lstm"),
        ({"ppo.gamma": 1.5}, "ppo.gamma is 1.5: expected less than or equal to 1"),
        ({"ppo.learning_rate": float("nan")}, "ppo.learning_rate is nan"),
        ({"rollout.num_envs": 2.5}, "rollout.num_envs is 2.5"),
        ({"core.memory_length": True}, "core.memory_length is True"),
        ({"core.num_heads": 5}, "must divide core.embed_dim"),
        ({"preset": "recal"}, "preset is 'recal': expected one of general, paper"),
        ({"lr": 1}, "lr is RLlib's name; here it is ppo.learning_rate"),
        ({"n_steps": 1}, "Stable-Baselines3's name; here it is rollout.num_steps"),
        ({"use_sde": True}, "unknown setting use_sde. `gtrxl train --help`"),
        ({"ppo.ent_coef": [1, 2, 3]}, "ppo.ent_coef is [1, 2, 3]"),
        ({"ppo.clip_coef": [0.2, 0]}, "ppo.clip_coef is [0.2, 0]: expected a number above 0"),
        ({"aux.reward.wieght": 1}, "Did you mean aux.NAME.weight?"),
        ({"aux.reward": None}, "set aux.reward.weight to turn it on, or false for off"),
        ({"algorithm": "sac"}, "expected ppo, vmpo, pqn, imitation, package.module:Name"),
        ({"core.gate": lambda: 0}, "has no name to import it by"),
        ({"core": "lstm"}, "core is a section"),
        ({"core": {"kind": "gru", "kwargs.size": 1}}, "core.kwargs is for a core of your own"),
    ],
)
def test_a_mistake_names_its_key(settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Config.from_dict(settings)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_gives_way_to_other_settings_and_is_in_the_manual(name):
    config = Config.from_dict({"core": {"memory_length": 7}, "preset": name.upper()})
    assert config == Config.from_dict(PRESETS[name]).updated({"core.memory_length": 7})
    assert Config(seed=3).updated({"preset": name}) == Config.from_dict({"seed": 3, "preset": name})
    for other in PRESETS:
        before, after = (Config.from_dict({"preset": x, "ppo.gamma": 0.9}) for x in (other, name))
        assert before.updated({"preset": name, "ppo.gamma": 0.9}) == after
    assert f"| `{name}` |" in (Path(__file__).parents[2] / "docs/config.md").read_text()


@pytest.mark.parametrize(
    ("change", "left"),
    [
        ({"aux.next_obs.weight": 1}, ["next_obs", "reward", "rnd"]),
        ({"aux.reward": False}, ["rnd"]),
        ({"aux": {"reward": "off", "rnd": False}}, []),
        ({"aux": {}}, []),
        ({"preset": "paper", "aux.next_obs.weight": 1}, ["next_obs"]),
        ({"algorithm": "imitation"}, []),
        ({"algorithm": "imitation", "aux.reward.weight": 1}, ["reward"]),
    ],
)
def test_the_default_losses_stay_until_turned_off_and_then_stay_off(change, left):
    config = Config.from_dict(change)
    assert sorted(config.aux) == left
    assert Config().updated(change) == config == config.updated({})
    assert Config.from_dict(config.to_dict()) == Config.from_dict(config.flat()) == config


def test_general_is_the_default_and_paper_the_modules():
    paper = Config.from_dict({"preset": "paper"})
    assert (
        Config.from_dict({"preset": "general"}) == Config() == paper.updated({"preset": "general"})
    )
    assert build_core(paper).clone(dtype=gtrxl.GTrXL.dtype) == gtrxl.GTrXL()
    assert (paper.optimizer.kind, paper.ppo.kl_coef, paper.aux) == ("adam", 0, {})


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ({"rollout.num_envs": 2}, 2560),
        ({"rollout.num_envs": 128}, 40),
        ({"rollout.num_envs": 4096}, 16),
        ({"total_timesteps": 30_000}, 80),
        ({"total_timesteps": 1}, 20),
        ({"total_timesteps": 1, "rollout.num_steps": 320}, 320),
        ({"total_timesteps": 1, "preset": "paper"}, 64),
    ],
)
def test_the_batch_follows_the_budget_and_not_the_number_of_environments(change, steps):
    config = Config.from_dict(change)
    assert config.rollout.num_steps == Config().updated(change).rollout.num_steps == steps
    stored = Config.from_dict(config.to_dict())
    assert stored.updated({"total_timesteps": 10**7}).rollout.num_steps == steps


def test_without_a_core_there_is_no_other_memory_either():
    def memories(config):
        return config.inputs.prev_actions, config.inputs.symbol_counts, config.actor_critic.pointer

    none = Config.from_dict({"core.kind": "none"})
    assert memories(none) == memories(Config.from_dict({"algorithm": "imitation"})) == (0, 0, False)
    assert memories(none.updated({"actor_critic.pointer": True})) == (0, 0, True)
    assert memories(none.updated({"core.kind": "gru"})) == (1, 320, True)


def test_a_config_is_frozen():
    with pytest.raises(ValueError, match="frozen"):
        CLEAN.core.gate = "input"


def test_the_manual_lists_every_key_with_its_default():
    manual = (Path(__file__).parents[2] / "docs/config.md").read_text()
    for key, field in fields(Config).items():
        assert f"| `{key}` | `{json.dumps(field.default)}` |" in manual
    for theirs, ours in FOREIGN_KEYS["RLlib"].items():
        assert not theirs.startswith("attention") or re.search(f"`{theirs}`.*`{ours}`", manual)


def test_values_are_read_as_typed():
    typed = ["010", "1:30", "#fff", "None", "1e-3", "[1, 2]"]
    assert [parse_value(text) for text in typed] == [10, "1:30", "#fff", None, 0.001, [1, 2]]
    config = Config.from_dict({"env.kwargs": {"a": {"b": 1, "c": (5, 5)}}})
    assert config.updated({"env.kwargs.a.b": 2}).env.kwargs == {"a": {"b": 2, "c": [5, 5]}}


@pytest.mark.parametrize("text", ["go to: red", "key #2", "&a b", "- a", "~", "", "? a", "%d"])
def test_yamls_marks_in_a_flag_are_text(text):
    assert parse_value(text) == text


def test_foreign_names_lead_to_real_keys():
    for keys in FOREIGN_KEYS.values():
        named = [key for ours in keys.values() for key in re.findall(r"\w+[._][\w.]+", ours)]
        assert set(named) <= fields(Config).keys()


def test_words_and_dates_in_kwargs_stay_text(tmp_path):
    words = ["on", "no", "Off", "y", "2024-13-45", "2024-01-02", "=", "1.2.3"]
    (tmp_path / "c.yaml").write_text(
        f"env.kwargs: {{words: [{', '.join(words)}], flag: true, no: 1}}\nppo.norm_adv: no"
    )
    config = Config.from_file(tmp_path / "c.yaml")
    assert config.env.kwargs == {"words": words, "flag": True, "no": 1}
    assert config.ppo.norm_adv is False
    assert [parse_value(word) for word in words] == words


def test_kwargs_stay_with_the_part_that_they_were_for():
    config = Config.from_dict(
        {
            "env": {"id": "A-v0", "kwargs": {"size": 3}},
            "core": {"kind": "my:Core", "kwargs": {"decay": 1}},
            "optimizer": {"kind": "adamw", "kwargs": {"weight_decay": 1}},
        }
    )
    assert config.updated({"env.id": "A-v0", "env.kwargs.more": 1}).env.kwargs.keys() == {
        "size",
        "more",
    }
    assert config.updated({"env.kwargs": {}}).env.kwargs == {}
    assert config.updated({"env": {"id": "B-v0", "kwargs": {"n": 1}}}).env.kwargs == {"n": 1}
    other = config.updated({"core.kind": "lstm", "optimizer.kind": "adam"})
    assert (other.env.kwargs, other.core.kwargs, other.optimizer.kwargs) == ({"size": 3}, {}, {})


def test_evaluations_and_losses_kwargs_stay_with_their_parts_too():
    config = Config.from_dict(
        {"env.id": "A-v0", "eval.env.kwargs.size": 9, "aux.reward.kwargs.hidden_dim": 1}
    )
    same = config.updated({"env.id": "A-v0", "aux.reward.kind": "reward"})
    assert (same.eval, same.aux["reward"].kwargs) == (config.eval, {"hidden_dim": 1})
    other = config.updated({"env.id": "B-v0", "aux.reward.kind": "my:Loss"})
    assert other.eval.env.kwargs == other.aux["reward"].kwargs == {}
    assert "reward" not in config.updated({"aux.reward": False}).aux


def test_every_name_that_would_be_imported_is_listed():
    config = Config.from_dict({"aux.mykwargs.kind": "a:B", "env.kwargs.kind": "c:D"})
    assert list(config.imports().values()) == ["a:B"]
    assert Config(aux={"a:B": {}}).imports() == {"aux.a:B.kind": "a:B"}


def test_parts_passed_in_code_are_told_apart():
    parts = [partial(dict, "A"), partial(dict, "B"), partial(dict, n=1), lambda: 1, lambda: 2, dict]
    assert len({label_of(part) for part in parts}) == 6
    assert label_of(partial(dict, object())) == label_of(partial(dict, object()))


def test_a_class_or_a_function_stands_for_its_name():
    config = Config.from_dict({"core.kind": gtrxl.nn.GRU, "optimizer.kind": optax.sgd})
    assert config.imports() == {
        "core.kind": "gtrxl.nn.recurrent:GRU",
        "optimizer.kind": f"{optax.sgd.__module__}:sgd",
    }
    assert Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_every_mistake_is_named_at_once():
    settings = {"lr": 1, "model": {"attention_dim": 8, "max_seq_len": 9}, "ppo.gamma": 2}
    with pytest.raises(UsageError) as error:
        Config.from_dict(settings)
    assert [line.split()[0] for line in str(error.value).splitlines()] == [
        *("lr", "attention_dim", "max_seq_len", "ppo.gamma")
    ]


def test_meta_rl_shows_the_last_action_and_reward_unless_told_not_to():
    def shown(config):
        return config.inputs.prev_actions, config.inputs.prev_rewards

    meta = {"env.episodes_per_task": 4}
    assert shown(Config()) == (1, 0)
    assert shown(Config.from_dict(meta)) == shown(CLEAN.updated(meta)) == (1, 1)
    assert shown(Config.from_dict(meta | {"preset": "general"})) == (1, 1)
    blind = Config.from_dict({"inputs.prev_rewards": 0}).updated(meta)
    assert shown(blind) == shown(Config.from_dict(blind.to_dict())) == (1, 0)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"map": {"size": {"x": 9}}}, {"n": 1, "map": {"pay": 3, "size": {"x": 9, "y": 2}}}),
        ({"map": {"size": 9}}, {"n": 1, "map": {"pay": 3, "size": 9}}),
        ({"n": {"a.b": 2}, "map": {}}, {"n": {"a.b": 2}, "map": {}}),
        ({"n": {"a": 2}, "map": None}, {"n": {"a": 2}, "map": None}),
        ({}, {}),
    ],
)
def test_arguments_are_laid_over_others_by_one_rule(changes, expected):
    kwargs = {"n": 1, "map": {"pay": 3, "size": {"x": 1, "y": 2}}}
    config = Config.from_dict({"env.kwargs": kwargs}).updated({"env.kwargs": changes})
    assert config.env.kwargs == overlay(kwargs, changes) == expected


@pytest.mark.parametrize(("typed", "meant"), [("Auto", "auto"), ("off", False), (1, True)])
def test_a_switch_that_may_be_auto(typed, meant):
    assert Config.from_dict({"inputs.normalize_obs": typed}).inputs.normalize_obs == meant
