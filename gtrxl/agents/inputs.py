"""The default encoder: from the views of any supported spaces to one vector for each step."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gtrxl.agents.boards import as_cells, changed, count_cells, sums_of_changes
from gtrxl.agents.counts import count_over_time
from gtrxl.agents.images import as_image, image_shape
from gtrxl.data import Window
from gtrxl.envs import Spec, spaces
from gtrxl.envs.encoding import action_numbers, as_numbers
from gtrxl.masks import blank_out
from gtrxl.nn import CNN, MLP
from gtrxl.nn.kernels.layers import Dense
from gtrxl.nn.norms import Standardize
from gtrxl.nn.positions import sinusoids

Inputs = dict[str, Window]


class Normalizer(nn.Module):
    """Standardises inputs by their running statistics.

    Attributes:
        leaves: the places, among the observation's leaves, of those to standardise. A choice
            becomes a one-hot vector first.
        rewards: whether to standardise the view "prev_rewards".
    """

    spec: Spec
    leaves: tuple[int, ...]
    rewards: bool

    @nn.compact
    def __call__(self, inputs: Inputs, valid: Array | None, train: bool) -> Inputs:
        obs = inputs["obs"]
        parts = enumerate(spaces.leaves(self.spec.observation_space, obs.values))

        def standardized(leaf: spaces.Leaf) -> Array:
            i, (_, _, x) = next(parts)
            if i not in self.leaves:
                return x
            x = Standardize(name=f"leaf_{i}")(as_numbers(leaf, x), valid, train)
            return blank_out(obs.real, x)

        changed = {"obs": Window(spaces.build(self.spec.observation_space, standardized), obs.real)}
        if self.rewards and "prev_rewards" in inputs:
            rewards, real = inputs["prev_rewards"]
            rewards = Standardize(name="rewards")(rewards, valid, train)
            changed["prev_rewards"] = Window(blank_out(real, rewards), real)
        return inputs | changed


class Encoder(nn.Module):
    """Vectors through one MLP and each image through a CNN, joined and projected to D.

    With the view "changes", of the last two observations, boards are read as such. With those of
    `count_views`, it adds the symbols' counts, through a gate that can pick the one in question.
    """

    spec: Spec
    embed_dim: int
    mlp: MLP
    cnn: CNN
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, inputs: Inputs, valid: Array | None = None, train: bool = False) -> Array:
        obs, vectors, features = inputs["obs"], [], list[Array]()
        for i, (_, leaf, x) in enumerate(spaces.leaves(self.spec.observation_space, obs.values)):
            if "changes" in inputs and count_cells(leaf):
                values, real = inputs["changes"]
                pair = Window([*spaces.leaves(self.spec.observation_space, values)][i][2], real)
                vectors += self.board(leaf, Window(x, obs.real), pair, valid, train)
            elif image_shape(leaf):
                cnn = self.cnn.copy(name=f"cnn_{len(features)}")
                features.append(cnn(as_image(leaf, as_numbers(leaf, x)), valid, train))
            else:
                vectors.append(self.vector(leaf, Window(x, obs.real), valid, train))
        if actions := inputs.get("prev_actions"):
            for _, leaf, x in spaces.leaves(self.spec.action_space, actions.values):
                vectors.append(_flat(actions, action_numbers(leaf, x)))
        if rewards := inputs.get("prev_rewards"):
            vectors.append(_flat(rewards, rewards.values))
        if vectors:
            features.append(self.mlp(jnp.concatenate(vectors, axis=-1), valid, train))
        project = Dense(self.embed_dim, self.mlp.use_bias, self.dtype, name="project")
        encoded = project(jnp.concatenate(features, axis=-1)).astype(jnp.float32)
        if "counted_past" in inputs:
            counts = count_over_time(self.spec, inputs)[:, :, None]
            counts = Standardize(name="counts")(counts, valid, train)
            gate = nn.sigmoid(Dense(self.embed_dim, name="gate")(encoded) - 1)
            encoded += gate * Dense(self.embed_dim, name="project_counts")(counts[:, :, 0])
        if clock := inputs.get("clock"):
            encoded += sinusoids(clock.values, self.embed_dim)
        return encoded

    def vector(self, leaf: spaces.Leaf, frames: Window, valid: Array | None, train: bool) -> Array:
        """[B, T, features], of a part of the observation that is no image."""
        return _flat(frames, as_numbers(leaf, frames.values))

    def board(
        self, leaf: spaces.Leaf, frames: Window, pair: Window, valid: Array | None, train: bool
    ) -> list[Array]:
        """Its cells, scaled to weigh as much as one; and counts of all, of gone and of new ones."""
        cells = Standardize()(as_cells(leaf, frames.values), valid, train)
        both = as_cells(leaf, pair.values)
        counts = [both[:, :, 1:].mean(3), *sums_of_changes(both, changed(both, pair.real))]
        counted = Standardize()(jnp.concatenate(counts, axis=-1), valid, train)
        return [_flat(frames, cells) / count_cells(leaf) ** 0.5, counted[:, :, 0]]


class PrivilegedEncoder(nn.Module):
    """Adds the privileged state, standardised and through an MLP, to the critic's features `y`."""

    spec: Spec
    mlp: MLP

    @nn.compact
    def __call__(self, y: Array, state: Window, valid: Array | None, train: bool) -> Array:
        parts = spaces.leaves(self.spec.privileged_space, state.values)
        x = jnp.concatenate([_flat(state, as_numbers(leaf, x)) for _, leaf, x in parts], axis=-1)
        x = Standardize()(x[:, :, None], valid, train)[:, :, 0]
        return y + Dense(y.shape[-1], name="project")(self.mlp(x, valid, train))


def _flat(window: Window, x: Array) -> Array:
    return blank_out(window.real, x).reshape(*x.shape[:2], -1)


def default_encoder(
    spec: Spec,
    embed_dim: int,
    core_dtype: Any,
    hidden_dims: Sequence[int],
    activation: str,
    use_bias: bool,
    norm: str,
    conv_filters: Sequence[tuple[int, int, int]],
    conv_padding: str,
    pool: str,
    kind: type[Encoder] = Encoder,
) -> Encoder:
    """From the settings of `encoder`."""
    layers = {"activation": activation, "use_bias": use_bias, "norm": norm, "dtype": core_dtype}
    mlp, cnn = MLP(hidden_dims, **layers), CNN(conv_filters, conv_padding, pool, **layers)
    return kind(spec, embed_dim, mlp, cnn, core_dtype)
