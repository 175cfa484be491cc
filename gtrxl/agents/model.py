"""A network with its views served: the same declaration for acting, learning and bootstrapping."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import nan
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from gtrxl.agents.network import Network, Output
from gtrxl.compiled import ONE_THREAD, RUN_ONCE, SharedJit
from gtrxl.data import History, SequenceBatch, Trajectory, View, Window
from gtrxl.data.views import INFO, Views
from gtrxl.envs import Spec, spaces
from gtrxl.envs.vector import Observation
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree, select
from gtrxl.nn import Action, Joint, recall
from gtrxl.nn.heads import option_grid


class Carry(NamedTuple):
    """What the network carries from one step to the next, for B rows."""

    history: History
    cache: PyTree
    keys: Array  # [B, 2], so that no row depends on the others; or one, [2]


@dataclass(frozen=True, eq=False)
class Model:
    """Pure functions of the network's variables."""

    network: Network
    spec: Spec
    greedy: bool = False  # its logits are values of actions, and so not to be sampled

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.network, self.spec, self.greedy)  # without the compiled code

    def jit(self, function: Callable[..., Any], *donate: int, **static: Any) -> SharedJit:
        """`function(self, *args, **static)`, compiled."""
        programs, key = vars(self).setdefault("_programs", {}), (function, donate, *static.items())
        if key not in programs:
            programs[key] = SharedJit(
                partial(function, self, **static), donate=donate, options=ONE_THREAD
            )
        return programs[key]

    @cached_property
    def step_views(self) -> dict[str, View]:
        pointed = {"pointed": View("action", -1)} if getattr(self.network, "pointer", None) else {}
        return dict(self.network.views) | pointed

    @cached_property
    def views(self) -> dict[str, View]:
        memory = View("record", range(-self.network.span, 0), per_sequence=True)
        return self.step_views | {"memory": memory}

    @property
    def reads_privileged(self) -> bool:
        return any(view.column == "privileged" for view in self.step_views.values())

    def init(self, key: Array) -> PyTree:
        """The variables for a key of two uint32s."""
        whole, shapes = self._traced_init
        leaves = SharedJit(jaxpr_as_fun(whole), options=RUN_ONCE)(key)
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    @property
    def shapes(self) -> PyTree:
        """Of the variables."""
        return self._traced_init[1]

    @cached_property
    def _traced_init(self) -> tuple[ClosedJaxpr, PyTree]:
        def inputs() -> tuple[PyTree, PyTree]:
            return as_sequence(self._blank_inputs(1)), self.network.initial_memory(1)

        def init(key: Array) -> PyTree:
            return self.network.lazy_init(key, *jax.eval_shape(inputs))

        try:
            return jax.make_jaxpr(init, return_shape=True)(jax.ShapeDtypeStruct((2,), "uint32"))
        except ValueError as error:
            raise UsageError(f"cannot build the network: {error}") from error

    @cached_property
    def step_shapes(self) -> dict[str, PyTree]:
        """Of what the network makes of one step of one row."""

        def step(variables: PyTree) -> dict[str, PyTree]:
            cache = self.network.apply(variables, self.network.initial_memory(1), method="prefill")
            stepped: Any = self.network.apply(
                variables, self._blank_inputs(1), cache, method="step"
            )
            out = Output.of(stepped[0])
            return vars(out) | {"sample": out.policy.mode(), "record": stepped[2]}

        return jax.eval_shape(step, self.shapes)

    def blank_step(self, batch_size: int) -> dict[str, PyTree]:
        """Zeros for each column that the environment gives."""

        def zeros(leaf: spaces.Leaf) -> Array:
            return jnp.zeros((batch_size, *leaf.shape), spaces.array_dtype(leaf))

        return {
            "obs": spaces.build(self.spec.observation_space, zeros),
            "action": spaces.build(self.spec.action_space, zeros),
            "reward": jnp.zeros(batch_size, jnp.float32),
            "privileged": spaces.build(self.spec.privileged_space, zeros) or None,
        }

    def blank_history(self, batch_size: int, more: Mapping[str, View] = {}) -> History:
        """Deep enough for the network's views, and for `more`."""
        record = _zeros(self.step_shapes["record"], batch_size)
        return History.blank(
            {**self.views, **more}, self.blank_step(batch_size) | {"record": record}
        )

    def blank_trajectory(self, views: Views, batch_size: int, num_steps: int) -> Trajectory:
        """Zeros in each column that an algorithm gets, and in those of `info` that `views` read."""
        step, flag = self.blank_step(1), jnp.zeros(1, bool)
        mask = jnp.zeros((1, sum(self.spec.choices)), bool) if self.spec.mask_in else None
        numbers = ["scaled_reward", "standard_reward", "next_value"]
        numbers += [view.column for view in views.values() if view.column.startswith(INFO)]
        step |= {name: self.step_shapes[name] for name in ("sample", "policy", "value", "record")}
        step |= {"next_obs": step["obs"], "next_privileged": step["privileged"]}
        step |= {"mask": mask, "position": jnp.zeros(1, jnp.int32)}
        step |= dict.fromkeys(["terminated", "truncated", "real"], flag)
        step |= dict.fromkeys(numbers, step["reward"])
        columns, history = (
            _zeros(step, batch_size, num_steps),
            self.blank_history(batch_size, views),
        )
        return Trajectory.from_steps(columns, columns["real"], history)

    def prefill(self, variables: PyTree, history: History) -> PyTree:
        window = history.inputs({"memory": self.views["memory"]}, {})["memory"]
        return self.network.apply(variables, recall(self.network, *window), method="prefill")

    def begin(self, variables: PyTree, history: History, keys: Array) -> Carry:
        """For as long as the weights stay as they are: the cache stands in for the records."""
        recent = {name: column for name, column in history.columns.items() if name != "record"}
        return Carry(History(recent, history.position), self.prefill(variables, history), keys)

    def act(
        self,
        variables: PyTree,
        carry: Carry,
        observation: Observation,
        epsilon: Array | None = None,
        sample: Action | None = None,
        deterministic: bool = False,
        extras: tuple[str, ...] = (),
    ) -> tuple[Carry, dict[str, PyTree]]:
        """The next carry, and this step of the actor's columns.

        The "action" is as the environment gets it, and the "sample" as the policy drew it, unless
        that is given. `extras` may name the "features", and the "intermediates" that are sown.
        A critic that lacks its privileged state gives NaN.
        """
        history, cache, keys = carry
        if "reward" in history.columns:  # the last step's reward comes with this observation
            rewards = jnp.asarray(history.columns["reward"]).at[:, -1].set(observation.reward)
            history = History(history.columns | {"reward": rewards}, history.position)
        history = history.reset(observation.episode_start)
        hidden, is_known = self._privileged(observation)
        step = {"obs": observation.obs, "privileged": hidden, "reward": observation.reward}
        inputs = _serve(history, self.step_views, step)
        mutable = [name for name in extras if name == "intermediates"]
        (out, cache, record), sown = self.network.apply(
            variables, inputs, cache, history.position == 0, method="step", mutable=mutable
        )
        policy, value = out = Output.of(out)
        policy = self._masked(policy, observation.mask)
        if sample is None and (deterministic or (self.greedy and epsilon is None)):
            sample = policy.mode()
        elif sample is None:
            keys, draws = _split(keys, len(value))
            sample = jax.vmap(_draw, (0, 0, None))(policy, draws, epsilon)
        made = {"action": self.spec.to_env(*sample, xp=jnp), "record": record}
        columns = {"sample": sample, "policy": policy, "value": value if is_known else value * nan}
        known = {"features": out.features, "intermediates": sown.get("intermediates", {})}
        columns |= made | {name: known[name] for name in extras}
        return Carry(history.append(step | made), cache, keys), columns

    def forward(self, variables: PyTree, batch: SequenceBatch) -> Output:
        """The policy, the value and the features at each step of a batch."""
        arguments = self._arguments(batch.inputs, batch.episode_start, batch.valid)
        out = Output.of(self.network.apply(variables, *arguments)[0])
        return replace(out, policy=self._masked(out.policy, batch.columns["mask"]))

    def value(self, variables: PyTree, history: History, obs: PyTree, privileged: PyTree) -> Array:
        """The value of seeing `obs` next, in the same episode."""
        served = _serve(history, self.views, {"obs": obs, "privileged": privileged})
        inputs = as_sequence(served) | {"memory": served["memory"]}
        out = self.network.apply(variables, *self._arguments(inputs, None, None))[0]
        return Output.of(out).value[:, 0]

    def statistics(self, variables: PyTree, batch: SequenceBatch) -> PyTree:
        """The `batch_stats` after the network has seen a batch."""
        arguments = self._arguments(batch.inputs, batch.episode_start, batch.valid)
        _, moved = self.network.apply(variables, *arguments, train=True, mutable="batch_stats")
        return moved["batch_stats"]

    def _privileged(self, observation: Observation) -> tuple[PyTree, bool]:
        """The privileged state, or zeros if the observation lacks any; and whether it had all."""
        blank, given = (
            self.blank_step(len(observation.reward))["privileged"],
            observation.privileged,
        )
        ours = blank and {key: (given or {}).get(key) for key in blank}
        is_known = jax.tree.map(jnp.shape, ours) == jax.tree.map(jnp.shape, blank)
        return ours if is_known else blank, is_known or not self.reads_privileged

    def _masked(self, policy: Joint, mask: Array | None) -> Joint:
        return policy.masked(None if mask is None else mask[..., option_grid(self.spec.choices)[0]])

    def _arguments(self, inputs: dict[str, Window], *flags: Array | None) -> tuple[Any, ...]:
        steps = {name: inputs[name] for name in self.step_views}
        return steps, recall(self.network, *inputs["memory"]), *flags

    def _blank_inputs(self, batch_size: int) -> dict[str, Window]:
        step = self.blank_step(batch_size)
        return _serve(History.blank(self.step_views, step), self.step_views, step)


def as_sequence(step: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[:, None], step)


def _zeros(row: PyTree, *axes: int) -> PyTree:
    """Like the arrays of one row, with these axes in place of the first."""
    return jax.tree.map(lambda x: jnp.zeros((*axes, *x.shape[1:]), x.dtype), row)


def _serve(history: History, views: dict[str, View], step: dict[str, PyTree]) -> dict[str, Window]:
    known = {"obs": step["obs"], "privileged": step["privileged"], "position": history.position}
    return history.inputs(views, known)


def _draw(policy: Joint, key: Array, epsilon: Array | None) -> Action:
    """A sample of one row's policy. With `epsilon` its mode, or by that chance any allowed one."""
    if epsilon is None:
        return policy.sample(key)
    coin, key = jax.random.split(key)
    even = policy.replace(discrete=policy.discrete.replace(logits=0 * policy.discrete.logits))
    return select(jax.random.uniform(coin) < epsilon, even.sample(key), policy.mode())


def _split(keys: Array, rows: int) -> tuple[Array, Array]:
    """The keys to carry on, and one for each row to draw with."""
    if keys.ndim == 1:
        split = jax.random.split(keys, rows + 1)
        return split[0], split[1:]
    split = jax.vmap(jax.random.split)(keys)
    return split[:, 0], split[:, 1]
