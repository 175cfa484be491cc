"""Every seam takes a user's own part, and the built-in parts do what they say."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import gtrxl
from gtrxl import UsageError, viz
from gtrxl.algorithms import PPO, NextObsLoss, RewardLoss
from gtrxl.cli import main
from gtrxl.config.parts import find_part
from gtrxl.data import View, Window
from gtrxl.envs import Spec
from gtrxl.nn import GRU, Action, GTrXL, Joint, PolicyHead
from gtrxl.training.optimizers import Optimizer
from tests import parts
from tests.helpers import Counter, Ragged, assert_close, assert_same, tiny, train, trainer_for

OWN = {
    "env.id": "tests.helpers:Ragged",
    "num_devices": 2,
    "rollout.layout": "padded",
    "network": "tests.parts:network",
    "core": {"gate": parts.Mix, "position": "tests.parts:Table"},
    "encoder": {"kind": "tests.parts:Linear", "kwargs": {"gain": 0.5}, "hidden_dims": [64]},
    "aux.turn": {"kind": "tests.parts:Cosine", "weight": [1, 0]},
    "algorithm": "tests.parts:A2C",
    "algorithm_kwargs.bonus": [0.4, 0],
    "optimizer": {"kind": "tests.parts:injected", "kwargs": {"b1": 0.5}},
    "loggers": ["tests.parts:Journal"],
}
NONE = {"core.kind": "none"}


def stop_after(updates):
    return lambda row, _: row["global_step"] < 48 * updates


@pytest.fixture(scope="module")
def own():
    return train(OWN)


def test_own_parts_train_by_name_on_two_devices(own):
    metrics, params = own.metrics, own.agent.variables["params"]
    assert metrics["losses/replay_error"].max() < 1e-5
    assert metrics["charts/steps"].tolist() == [0, 4, 8, 12]
    assert_close(metrics["charts/bonus"], np.array([0.4, 0.3, 0.2, 0.1]), 1e-6)
    assert_close(metrics["charts/aux_turn_weight"], np.array([1, 0.75, 0.5, 0.25]), 1e-6)
    assert np.isfinite([metrics["losses/aux_turn"], metrics["losses/error"]]).all()
    assert [x.any() for p, x in jax.tree.leaves_with_path(params) if p[-1].key == "table"] == [True]
    assert params["value"]["hidden"]["dense_0"]["kernel"].shape == (8, 2)
    assert own._checkpoints[-1].arrays["learner/aux/turn/Dense_0/bias"].any()


def test_own_parts_resume_bit_for_bit_and_only_with_consent(own, tmp_path):
    parts.Journal.events.clear()
    train(OWN, tmp_path, callback=stop_after(1))
    assert main(["--no-compile-cache", "resume", str(tmp_path)]) == 2
    assert main(["--no-compile-cache", "resume", str(tmp_path), "--allow-import"]) == 0
    resumed = gtrxl.load(tmp_path, allow_import=True)
    assert_same(resumed._checkpoints[-1].arrays, own._checkpoints[-1].arrays)
    assert parts.Journal.events == [
        *[("made", 0), ("open", 0), ("log", 48), ("close", None)],
        *[("made", 48), ("open", 0), ("log", 96), ("log", 144), ("log", 192), ("close", None)],
    ]


@pytest.mark.parametrize("key", sorted(tiny(OWN).imports()))
def test_no_name_in_a_folder_is_imported_unasked(key, tmp_path):
    name, setting = tiny(OWN).imports()[key], key.removesuffix("[0]")
    config = tiny({"env.id": "CartPole-v1", "encoder.hidden_dims": [64]}).updated({setting: name})
    (tmp_path / "config.json").write_text(config.model_dump_json())
    with pytest.raises(UsageError, match=f"is {name}, and importing that would run its code"):
        gtrxl.resume(tmp_path)


def test_own_parts_are_traced_and_drawn(own):
    trace = own.agent.trace(Ragged())
    steps = len(trace.rewards)
    assert (trace.attention.shape, trace.gates.shape) == ((steps, 1, 2, 4), (steps, 1, 2, 8))
    assert len(viz.plot_gates(trace).axes[0].patches) == 2

    trainer, state = trainer_for({"core.gate": parts.Plain}, Ragged())
    trace = trainer.agent(state).trace(Ragged())
    assert_close(trace.attention.sum(-1), np.ones((len(trace.rewards), 1, 2)))
    with pytest.raises(UsageError, match="openness"):
        viz.plot_gates(trace)


@pytest.mark.parametrize("algorithm", ["ppo", "vmpo"])
def test_continuous_actions_are_learned_and_a_run_resumes_bit_for_bit(algorithm, tmp_path):
    settings = NONE | {"algorithm": algorithm, "total_timesteps": 150 * 48, "checkpoint_every": 999}
    if algorithm == "vmpo":
        settings |= {"vmpo": {"eps_alpha_std": 0.001}, "ppo.learning_rate": 0.01}
    else:
        settings |= {"optimizer.kind": "muon", "ppo": {"learning_rate": 0.005, "kl_coef": 0}}
        settings |= {"aux": {"reward": {}, "next_obs": {"weight": 0.5}}}
    run = train(settings, env=parts.Aim())
    assert run.metrics["charts/episodic_return"][0] < -0.5
    assert gtrxl.evaluate(run.agent, parts.Aim()).returns.mean() > 0.85
    if algorithm == "ppo":
        assert_close(run.metrics["losses/aux_reward"][0], 0.6, 0.3)
        assert run.metrics["losses/aux_reward"][-10:].mean() < 0.4
        assert run.metrics["losses/aux_next_obs"][-1] < 0.01
    train(settings, tmp_path, env=parts.Aim(), callback=stop_after(70))
    resumed = gtrxl.resume(tmp_path, env=parts.Aim(), progress=False)
    assert_same(resumed._checkpoints[-1].arrays, run._checkpoints[-1].arrays)


def test_the_built_in_auxiliary_losses_by_hand():
    spec, real = Spec.of(parts.Aim(), {}, None), jnp.ones((1, 1), bool)
    action = Window((jnp.array([[1]]), jnp.array([[[1.0]]])), real)  # the Box's 1 is read as 0.5
    inputs = {"action": action, "reward": Window(jnp.array([[2.0]]), real)}
    inputs["next"] = Window(jnp.array([[[0.25]]]), real)

    def loss(module, first, second):
        layers = {"Dense_0": first, "Dense_1": second}
        params = {
            k: {"kernel": jnp.array(x), "bias": jnp.zeros(len(x[0]))} for k, x in layers.items()
        }
        return module.apply({"params": params}, jnp.array([[[3.0]]]), inputs)[0, 0]

    assert loss(RewardLoss(spec, 1), [[1.0], [2]], [[100.0, 1, 0.5]]) == (4 * 1.5 - 2) ** 2 / 2
    assert (
        loss(NextObsLoss(spec, 1, symlog=False), [[0.25]], [[1.0], [100], [1], [2]])
        == (1.25 - 0.25) ** 2 / 2
    )
    inputs["next"] = Window(jnp.array([[[1 - np.e**9]]]), real)
    assert_close(loss(NextObsLoss(spec, 1), [[0.0]], [[0.0]] * 4), 9**2 / 2)


def aux_of(view, reduce=lambda x: x):
    class Own(nn.Module):
        views = (("seen", view),)

        def __call__(self, y, inputs):
            return reduce(inputs["seen"].values * 1.0)

    return Own()


def test_an_auxiliary_loss_sees_the_final_observation_and_the_steps_own_reward():
    aux = {"next": aux_of(View("obs", 1), lambda x: x[..., 0]), "reward": aux_of(View("reward"))}
    metrics = train(NONE | {"rollout.layout": "padded"}, env=Counter, aux=aux).metrics
    assert_close([metrics["losses/aux_next"], metrics["losses/aux_reward"]], [np.full(4, 2)] * 2)


def looking_ahead(config, spec):
    return gtrxl.build_network(config, spec).clone(views=(("obs", View("obs", range(2))),))


class Broken(nn.Module):
    def __call__(self, inputs, valid, train):
        raise ValueError("my own mistake")


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"aux.novelty.weight": 1}, {}, "novelty is not built in: set aux.novelty.kind"),
        ({"aux.reward.kwargs.size": 1}, {}, "RewardLoss with aux.reward.kwargs"),
        ({}, {"aux": {"a": aux_of(View("score"))}}, "aux.a: there is no column 'score'"),
        (
            {},
            {"aux": {"a": aux_of(View("reward"), jnp.mean)}},
            r"aux.a must return a loss for each",
        ),
        ({}, {"network": looking_ahead}, "looks into the future, which an actor cannot"),
        ({"encoder.kind": Broken, "encoder.hidden_dims": [64]}, {}, "network: my own mistake"),
        ({"core.gate": "tests.parts:Nope"}, {}, "core.gate is tests.parts:Nope, but that module"),
        ({"algorithm": "tests.parts:Mix"}, {}, "not a gtrxl.algorithms.Algorithm"),
        ({"optimizer.kwargs.beta": 1}, {}, "adam with optimizer.kwargs {'beta': 1}"),
        ({}, {"loggers": [object()]}, "needs open"),
    ],
)
def test_a_part_that_cannot_work_is_refused_by_name(settings, given, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(
            {"core.kind": "none" if "core.gate" not in settings else "gtrxl"} | settings,
            tmp_path / "run",
            env=Ragged(),
            **given,
        )
    assert not list(tmp_path.iterdir())


class Deep(GTrXL):
    num_layers = 6


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"core.kind": Deep}, "Deep has a default num_layers of 6, but gets core.num_layers"),
        ({"algorithm": "vmpo", "ppo.ent_coef": 1}, "ppo.ent_coef is set, but VMPO does not read"),
        ({"vmpo.eps_eta": 1}, "vmpo.eps_eta is set, but PPO does not read it"),
    ],
)
def test_a_setting_that_will_not_count_gets_a_notice(settings, notice):
    with pytest.warns(UserWarning, match=notice):
        gtrxl.Trainer({"check_memory": False} | settings, env=Ragged())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"core.kind": "gru"},
        {"preset": "general", "core.kind": "lstm", "algorithm": "vmpo"},
        {"preset": "general", "encoder.kind": parts.Linear},
    ],
)
def test_a_right_run_gets_no_notice(settings):
    gtrxl.Trainer({"check_memory": False} | settings, env=Ragged())


def test_an_argument_that_overrides_the_config_gets_a_notice():
    with pytest.warns(UserWarning, match="already made ignores ppo.ent_coef"):
        gtrxl.Trainer(NONE | {"ppo.ent_coef": 1}, env=Ragged(), algorithm=parts.A2C(gamma=0.5))
    with pytest.warns(UserWarning, match="takes the place of network, my:network"):
        gtrxl.Trainer(NONE | {"network": "my:network"}, env=Ragged(), network=parts.network)


def test_an_algorithms_fields_and_state_may_be_of_any_kind():
    class Varied(parts.A2C):
        spec: object
        barrier_coef: float
        decay: float | None = None

        def initial_state(self):
            return {"steps": 0, "key": jax.random.key(0), "weight": self.barrier_coef + self.decay}

    settings = NONE | {"algorithm_kwargs.decay": [1, 0], "aux.My-Loss.weight": 2}
    aux = {"My-Loss": aux_of(View("reward"))}
    trainer = gtrxl.Trainer(tiny(settings), env=Ragged(), algorithm=Varied, aux=aux)
    _, metrics = jax.eval_shape(lambda key: trainer.step(trainer.init(key)), jax.random.key(0))
    assert {"charts/decay", "charts/weight", "losses/aux_my_loss"} <= metrics.keys()
    assert "charts/key" not in metrics


def test_a_subclass_of_ppo_gets_its_settings_and_adds_a_term():
    class Shy(PPO):
        shyness: float = 2.0

        def loss(self, policy, value, targets):
            loss, terms = super().loss(policy, value, targets)
            return loss + self.shyness * value**2, terms | {"size": value**2}

    trainer = gtrxl.Trainer(tiny(NONE), env=Ragged(), algorithm=Shy)
    _, metrics = jax.eval_shape(lambda key: trainer.step(trainer.init(key)), jax.random.key(0))
    assert {"losses/size", "losses/clipfrac", "charts/ent_coef"} <= metrics.keys()


@pytest.mark.parametrize("own", ["critic_core", "critic_encoder"])
def test_the_critic_may_have_only_one_part_of_its_own(own):
    def network(config, spec):
        part = GRU(8, 1) if own == "critic_core" else parts.Linear(8)
        return gtrxl.build_network(config, spec).clone(**{own: part})

    trainer = gtrxl.Trainer(tiny({"core.kind": "gru"}), env=Ragged(), network=network)
    state, _ = jax.eval_shape(lambda key: trainer.step(trainer.init(key)), jax.random.key(0))
    assert set(state.learner.variables["params"]) == {"encoder", "core", "policy", "value", own}


def test_a_heads_own_distribution_acts():
    @struct.dataclass
    class Last(Joint):
        def sample(self, key):
            return Action(jnp.array([2]), jnp.zeros(0))

    class Head(PolicyHead):
        def __call__(self, *args):
            usual = super().__call__(*args)
            return Last(usual.discrete, usual.continuous)

    def network(config, spec):
        return gtrxl.build_network(config, spec).clone(policy=Head(spec.choices))

    trainer, state = trainer_for(NONE, Ragged(), network=network)
    assert (trainer.collect(state)[1]["action"] == 2).all()


def moves(make, **settings):
    """How far a weight goes in two steps, at rates 0.1 and 0.01."""
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    named = gtrxl.Config.from_dict({"preset": "paper"} | settings).optimizer
    optimizer = Optimizer(make or find_part("optimizer.kind", named.kind), named.kwargs, params)
    grads, state, found = {"w": jnp.eye(2), "b": jnp.ones(2)}, optimizer.at(0.1).init(params), []
    for rate in (0.1, 0.01):
        updates, state = optimizer.at(rate).update(grads, state, params)
        found.append([-updates["w"][0, 0], -updates["b"][0]])
    return np.array(found), optimizer.follows_rate


@pytest.mark.parametrize(
    "make",
    [
        None,
        parts.injected,
        lambda rate: optax.chain(optax.clip(9), optax.apply_if_finite(parts.injected(rate), 1)),
        lambda rate: optax.adam(optax.linear_schedule(rate, rate, 9)),
        lambda rate: parts.injected(lambda step: rate),
    ],
)
def test_an_optimiser_follows_the_rate_however_it_holds_it(make):
    assert_close(moves(make), (np.array([[0.1, 0.1], [0.01, 0.01]]), True), 1e-5)


def test_an_optimiser_that_cannot_follow_the_rate_says_so():
    with pytest.raises(UsageError, match="needs its learning rate as a Python number"):
        moves(lambda rate: optax.adam(optax.warmup_cosine_decay_schedule(0, rate, 1, 9)))
    with pytest.warns(UserWarning, match="do not read the rate"):
        assert_close(moves(lambda rate: optax.sgd(2.0)), (np.full((2, 2), 2), False))
    assert_close(moves(optax.sgd(2.0)), (np.full((2, 2), 2), False))


def test_muon_is_optaxs_on_adams_scale_and_adamw_decays():
    params = {"w": jnp.ones((2, 2))}
    theirs = optax.contrib.muon(0.4)
    step = theirs.update({"w": jnp.eye(2)}, theirs.init(params), params)[0]["w"][0, 0]
    assert_close(moves(None, optimizer={"kind": "muon"})[0][0, 0], -step, 1e-6)
    assert 0.1 <= moves(None, optimizer={"kind": "muon"})[0][0, 1] < 0.16
    decayed = moves(None, optimizer={"kind": "adamw", "kwargs": {"weight_decay": 1}})
    assert_close(decayed[0][0], np.array([0.2, 0.2]))


def test_a_logger_that_fails_gives_one_notice_and_the_run_goes_on():
    class Offline(parts.Journal):
        def log(self, row):
            raise ConnectionError("no route")

    class Rows(list):  # false while it is empty
        def __call__(self, row, agent):
            self.append(row)

    with pytest.warns(UserWarning, match="Offline.log failed.*no route") as notices:
        train(NONE, env=Ragged(), loggers=[Offline()], callback=(rows := Rows()))
    assert len(rows) == 4
    assert len(notices) == 1
