"""Multi-head attention over a sliding window, for a whole sequence and for one cached step."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.nn.kernels import accelerator, band, operations, plain
from gtrxl.nn.memory import window_mask
from gtrxl.nn.parts import Make, check_result, check_turns_by_lag, make_position, overrides
from gtrxl.nn.positions import Position, Relative


class Terms(NamedTuple):
    """What a position scheme adds to scores. It depends on the weights alone."""

    bias: Any = None  # [H, lags]
    r: Any = None  # [H, K, lags]
    u: Any = None  # [H, K]
    v: Any = None  # [H, K]

    def along_lags(self, f: Callable[[Array], Array]) -> "Terms":
        return self._replace(bias=jax.tree.map(f, self.bias), r=jax.tree.map(f, self.r))


class Ring(NamedTuple):
    """One layer's keys and values for acting: M + 1 slots, the oldest overwritten first."""

    keys: Array  # [G, B, K, M + 1]
    values: Array  # [G, B, K, M + 1]
    terms: Terms  # for lags M to 0 twice over, so that any rotation of them is a slice
    turned: Array | None = None  # `keys`, each turned once, with its slot as its place


class Attention(nn.Module):
    """A: each step attends to itself and to at most M `earlier` steps.

    Its H heads of queries share G heads of keys and values.

    Sows `weights` by lag, 0 first: [B, H, T, M + 1] for a sequence and [B, H, M + 1] for a step.
    """

    embed_dim: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    memory_length: int
    make_position: Make
    pre_norm: bool  # whether it keeps the parameters of `norm`
    attention_scale: float
    dtype: Any
    implementation: str

    def setup(self) -> None:
        width, inner, init = self.embed_dim, self.num_heads * self.head_dim, nn.initializers
        shared = self.num_kv_heads
        self.w_q, self.w_k, self.w_v = (
            self.param(name, init.lecun_normal(), (width, heads * self.head_dim), jnp.float32)
            for name, heads in (("Wq", self.num_heads), ("Wk", shared), ("Wv", shared))
        )
        self.w_o = self.param("Wo", init.lecun_normal(), (inner, width), jnp.float32)
        if self.pre_norm:
            self.scale = self.param("scale", init.ones, (width,), jnp.float32)
            self.bias = self.param("bias", init.zeros, (width,), jnp.float32)
        self.position = make_position(self.make_position)
        if isinstance(self.position, Relative):  # checkpoints have Wr, u and v beside Wq
            nn.share_scope(self, self.position)
        if self.is_initializing():
            check_turns_by_lag(self.position, self.num_heads, self.head_dim)

    def score(
        self, q: Array, aim: Any, keys: Array, terms: Terms, places: Any, align: Callable
    ) -> Array:
        """The scores [H, B, Q, W] of queries [H, B, Q, K] for keys [G, B, K, W]:

            (turn(q_i + u, i) . turn(k_j, j) + aim_i . r[i - j]) / sqrt(K) + bias[i - j]

        `places` holds i and j, or for j None if the keys are turned already. `align` moves what is
        laid out by lag to the keys at those lags.
        """
        (i, j), (bias, r, u, _), dot, scale = places, terms, self.ops.dot, self.sharpness
        q_u = q if u is None else q + u[:, None, None]
        scores = dot(self.turn(q_u, i) * scale, keys if j is None else self.turn_keys(keys, j))
        if r is not None:
            scores += align(dot(jax.lax.collapse(aim * scale, 1, 3), r).reshape(*q.shape[:3], -1))
        if bias is not None:
            scores += align(bias[:, None, None].repeat(q.shape[2], axis=2))
        return scores

    def __call__(self, x: Array, past: Callable[[int], Array], earlier: Array) -> Array:
        """[B, T, D]: the steps `x` attend to `[past, x]`, at most `earlier` [B, T] steps back.

        `past(n)` gives the newest n slots of the memory, [B, n, D].
        """
        (batch, steps), window, terms = earlier.shape, self.memory_length, self.terms()
        size, traced = band.block_size(steps), self.is_mutable_collection("intermediates")
        q = self.ops.transposed(band.query_blocks(self.queries(x, batch), size), 2, 0, 1, 3)
        own, earlier = self.keys_and_values(x, batch), band.query_blocks(earlier, size)
        aim = self.aim(q, terms, earlier)

        def attend(slots: int) -> Array:
            keys, values = (
                band.key_blocks(jnp.concatenate(pair, axis=3), size, slots)
                for pair in zip(self.keys_and_values(past(slots), batch), own, strict=True)
            )
            extra = min(size - 1, window - slots)  # a block's later steps have longer lags
            near = terms.along_lags(
                lambda a: band.padded(a[..., window - slots - extra :], a.ndim - 1, size - extra)
            )
            places, align = np.arange(slots + size), partial(band.lags_to_keys, extra=extra)
            mask = window_mask(earlier, window, slots)[None]
            if self.fuses and terms.r is None and not traced:
                return self.fused(q, keys, values, near, (places[slots:], places), mask)
            scores = self.score(q, aim, keys, near, (places[slots:], places), align)
            if traced:
                weights = band.keys_to_lags(plain.softmax(scores, mask))[..., slots::-1]
                weights = weights.reshape(self.num_heads, batch, -1, slots + 1)[:, :, :steps]
                self.sow("intermediates", "weights", weights.swapaxes(0, 1))
            return self.ops.softmax_average(scores, mask, values)

        reach = plain.within_reach if traced else self.ops.within_reach
        y = self.join(reach(attend, window, earlier[:, 0].max()))
        return y.reshape(batch, -1, self.embed_dim)[:, :steps]

    def prefill(self, past: Array, batch: int) -> Ring:
        """The ring for `past` [B, M, D]. Its last slot is the one to write next."""
        keys, values = (band.padded(a, 3, 1) for a in self.keys_and_values(past, batch))
        ring = Ring(keys, values, self.terms().along_lags(lambda a: jnp.tile(a, 2)))
        if not overrides(self.position, Position, "turn"):
            return ring
        return ring._replace(turned=self.turn_keys(keys, np.arange(self.memory_length + 1)))

    def step(self, x: Array, ring: Ring, slot: Array, earlier: Array) -> tuple[Array, Ring]:
        """Write `x` [B, D] to `slot`, and attend to it and the `earlier` [B] slots before it."""
        slots, batch = self.memory_length, len(earlier)
        key, value = self.keys_and_values(x, batch)
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot, axis=3)
        keys, values, turned = write(ring.keys, key), write(ring.values, value), ring.turned
        q = self.ops.transposed(self.queries(x, batch), 2, 0, 1, 3)
        terms = ring.terms.along_lags(
            lambda a: jax.lax.dynamic_slice_in_dim(a, slots - slot, slots + 1, axis=-1)
        )
        lag = (slot - jnp.arange(slots + 1)) % (slots + 1)  # of each slot, and the reverse
        aim = self.aim(q, terms, earlier[:, None])
        if turned is None:
            scores = self.score(q, aim, keys, terms, (np.array([slots]), slots - lag), lambda a: a)
        else:  # for the keys beyond `slot`, the query's place is one lap further on
            turned, laps = write(turned, self.turn_keys(key, slot[None])), np.array([0, slots + 1])
            q, aim = jax.tree.map(lambda a: a.repeat(2, axis=2), (q, aim))
            both = self.score(q, aim, turned, terms, (slot + laps, None), lambda a: a)
            scores = jnp.where(lag <= slot, both[:, :, :1], both[:, :, 1:])
        mask = (lag[None] <= earlier[:, None])[None, :, None]
        if self.is_mutable_collection("intermediates"):
            weights = plain.softmax(scores, mask)[:, :, 0][..., lag]
            self.sow("intermediates", "weights", weights.swapaxes(0, 1))
        y = self.join(self.ops.softmax_average(scores, mask, values))
        return y, Ring(keys, values, ring.terms, turned)

    def fused(
        self, q: Array, keys: Array, values: Array, terms: Terms, places: Any, mask: Array
    ) -> Array:
        """`score` and its softmax average in one operation, for positions without an `r`."""
        (i, j), bias = places, terms.bias
        if bias is not None:
            bias = band.lags_to_keys(bias[:, None, None].repeat(q.shape[2], axis=2))
        q, keys = self.turn(q, i), self.turn_keys(keys, j)
        return accelerator.attend(q, keys, values, bias, mask, self.sharpness)

    @property
    def ops(self) -> ModuleType:
        return operations(self.implementation)

    @property
    def fuses(self) -> bool:
        return self.implementation == "auto" and self.ops is plain

    @property
    def sharpness(self) -> float:
        return self.attention_scale * self.head_dim**-0.5

    def norm(self, x: Array) -> Array:
        """The layer norm before attention, in a form that only this module can read."""
        return self.ops.layer_norm(x, self.scale, self.bias)

    def queries(self, x: Array, batch: int) -> Array:
        """[B, T, H, K], of the B * T steps in `x` [..., D]."""
        q = self.ops.project(x, self.w_q, self.dtype)
        return q.reshape(batch, -1, self.num_heads, self.head_dim)

    def keys_and_values(self, x: Array, batch: int) -> list[Array]:
        """Each [G, B, K, T]."""
        both = self.ops.project_columns(x, jnp.hstack([self.w_k, self.w_v]), self.dtype)
        both = both.reshape(2, self.num_kv_heads, self.head_dim, batch, both.shape[1] // batch)
        return list(both.astype(self.dtype).swapaxes(2, 3))

    def join(self, heads: Array) -> Array:
        """[H, B, T, K] to [B * T, D]."""
        rows = self.ops.transposed(heads, 1, 2, 0, 3).reshape(-1, self.num_heads * self.head_dim)
        return self.ops.project(rows, self.w_o, self.dtype)

    def aim(self, q: Array, terms: Terms, earlier: Array) -> Array | None:
        """What meets `r`, if there is one: usually q + v."""
        if terms.r is None:
            return None
        reach = jnp.minimum(earlier, self.memory_length)
        aim = self.position.aim(q + terms.v[:, None, None], reach)
        check_result("position", self.position, "aim", aim, q.shape)
        return aim

    def turn(self, x: Array, places: Any) -> Array:
        turned = self.position.turn(x, places)
        check_result("position", self.position, "turn", turned, x.shape)
        return turned.astype(x.dtype)

    def turn_keys(self, keys: Array, places: Any) -> Array:
        return self.turn(keys.mT, places).mT

    def terms(self) -> Terms:
        """For lags M down to 0."""
        lags, h, k = np.arange(self.memory_length, -1, -1), self.num_heads, self.head_dim

        def checked(name: str, x: Any, *shape: int) -> Array:
            check_result("position", self.position, name, x, shape)
            return jnp.asarray(x, jnp.promote_types(self.dtype, jnp.float32))

        if (bias := self.position.bias(lags, h)) is not None:
            bias = checked("bias", bias, h, len(lags))
        match self.position.embed(lags, h, k, self.embed_dim):
            case None:
                return Terms(bias)
            case (r, u, v):
                r = checked("r", r, h, k, len(lags)).astype(self.dtype)
                return Terms(bias, r, checked("u", u, h, k), checked("v", v, h, k))
        raise ValueError(f"position {type(self.position).__name__}: embed must return (r, u, v)")
