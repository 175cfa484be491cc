"""Make a gate, positions or a weighing, ours or a user's; refuse one that breaks its contract."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.built_in import PARTS, built_in
from gtrxl.nn.gates import Gate
from gtrxl.nn.positions import Encoding, Position, Rotary
from gtrxl.nn.weighing import Sink, Softmax

Make = Callable[..., nn.Module]


def name_of(part: Any) -> str:
    if isinstance(part, partial):
        return name_of(part.func)
    return repr(part) if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def maker(role: str, choice: str | Make) -> Make:
    """What makes the part: a built-in one's class, or a user's class, partial or function."""
    key = f"core.{role}"
    if isinstance(choice, str) and choice in PARTS[key]:
        return built_in(key, choice)
    if isinstance(choice, nn.Module):
        raise ValueError(
            f"{role} is an instance of {name_of(choice)}, but each layer needs its own: pass the "
            "class, or a functools.partial of it"
        )
    if isinstance(choice, str) or not callable(choice):
        names = ", ".join(PARTS[key])
        raise ValueError(f"{role} is {choice!r}, expected one of {names}, or a Flax module's class")
    try:
        inspect.signature(choice).bind()
    except TypeError as error:
        raise ValueError(
            f"{role} {name_of(choice)} must make a module when called with no arguments: {error}"
        ) from None
    return choice


def takes_bias(make: Make) -> bool:
    return "bias" in inspect.signature(make).parameters


def make_gate(make: Make, bias: float | None, dtype: Any) -> nn.Module:
    gate = make(bias=bias) if bias is not None and takes_bias(make) else make()
    _check_takes("gate", make, gate, "x", "y")
    return gate.clone(dtype=dtype) if isinstance(gate, Gate) else gate


def make_weighing(make: Make) -> nn.Module:
    _check_takes("attention", make, weighing := make(), "scores", "mask")
    return weighing


def _check_takes(role: str, make: Make, made: Any, *arguments: str) -> None:
    name, call = f"{role} {name_of(make)}", f"({', '.join(arguments)})"
    if not isinstance(made, nn.Module) or not callable(made):
        raise ValueError(f"{name} made {type(made).__name__}, expected a Flax module of {call}")
    try:
        inspect.signature(made.__call__).bind(*arguments)
    except TypeError as error:
        raise ValueError(f"{name} cannot be called with {call}: {error}") from None


def make_position(make: Make) -> Position:
    position = make()
    if not isinstance(position, Position):
        raise ValueError(
            f"position {name_of(make)} made {type(position).__name__}, expected a gtrxl.nn.Position"
        )
    own_code = overrides(position, Position, "turn", "bias", "embed")
    if not own_code and type(position) is not Position:
        raise ValueError(f"position {name_of(make)} has none of the methods turn, bias and embed")
    return position


def encoding(position: Position, lags: Any, heads: int, head_dim: int, width: int) -> Encoding:
    """What `position` supplies for the `lags` of a window."""
    if (bias := position.bias(lags, heads)) is not None:
        check_result("position", position, "bias", bias, (heads, len(lags)))
    match position.embed(lags, heads, head_dim, width):
        case None:
            zeros = jnp.zeros((1, 1, heads, head_dim), jnp.float32)
            return Encoding(None, zeros, zeros, bias)
        case (r, u, v):
            check_result("position", position, "r", r, (heads, head_dim, len(lags)))
            check_result("position", position, "u", u, (heads, head_dim))
            check_result("position", position, "v", v, (heads, head_dim))
            return Encoding(r, u[None, None], v[None, None], bias)
    raise ValueError(f"position {name_of(position)}: embed must return (r, u, v)")


def turn(position: Position, x: Array, places: Any) -> Array:
    return _heads_first(position, "turn", x, places)


def aim(position: Position, q: Array, reach: Array) -> Array:
    return _heads_first(position, "aim", q, reach)


def _heads_first(position: Position, method: str, x: Array, argument: Any) -> Array:
    """`x` [B, T, H, K] through a method of `position`, which takes and gives [H, B, T, K]."""
    if not overrides(position, Position, method):
        return x
    x = jnp.moveaxis(x, 2, 0)
    result = getattr(position, method)(x, argument)
    check_result("position", position, method, result, x.shape)
    return jnp.moveaxis(result, 0, 2).astype(x.dtype)


def check_result(role: str, part: nn.Module, what: str, x: Any, shape: tuple[int, ...]) -> None:
    """Refuse what a part returned, unless it is an array of this shape."""
    if (got := getattr(x, "shape", type(x).__name__)) != shape:
        raise ValueError(
            f"{role} {name_of(part)} returned {got} for {what}, expected shape {shape}"
        )


def check_turns_by_lag(position: Position, num_heads: int, head_dim: int) -> None:
    """Refuse a `turn` under which the same queries and keys score otherwise a few places on."""
    if type(position) is Rotary or not overrides(position, Position, "turn"):
        return
    x = np.random.default_rng(0).normal(size=(num_heads, 1, 3, head_dim)).astype(np.float32)

    def scores(origin: int) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            arguments = jax.random.key(0), jax.numpy.asarray(x), origin + np.arange(3)
            turned, _ = position.clone().init_with_output(*arguments, method="turn")
        check_result("position", position, "turn", turned, x.shape)
        return np.asarray(turned) @ np.asarray(turned).mT

    if not np.allclose(scores(0), scores(5), rtol=1e-2, atol=1e-2):
        raise ValueError(
            f"position {name_of(position)} turns queries and keys so that a score depends on their "
            "places, and not on their lag alone: acting and learning would disagree"
        )


def check_weighing(make: Make, num_heads: int, memory_length: int) -> None:
    """Refuse a weighing in which, with random parameters, more counts than the query's own keys."""
    if make in (Softmax, Sink):
        return
    random, weighing, width = (
        np.random.default_rng(0),
        make().clone(parent=None),
        memory_length + 24,
    )
    scores = random.normal(size=(2, num_heads, 3, width)).astype(np.float32)
    mask = np.tile(np.arange(width) <= np.array([[0], [5], [15]]), (2, 1, 1, 1))

    def weigh(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
        noise = np.random.default_rng(0).random
        with jax.core.eval_context(), jax.default_matmul_precision("highest"):
            arguments = jnp.asarray(scores), jnp.asarray(mask)
            variables = weighing.init(jax.random.key(0), *arguments)
            variables = jax.tree.map(lambda x: x + 0.1 * noise(x.shape, np.float32), variables)
            weights = weighing.apply(variables, *arguments)
        check_result("attention", weighing, "the weights", weights, scores.shape)
        return np.asarray(weights, np.float32)

    # One query alone. Its keys are in another order, and fewer and other ones are masked.
    one = slice(1, 2), slice(None), slice(1, 2), random.permutation(width - 6)
    weights, alone = weigh(scores, mask), weigh(np.where(mask, scores, 20)[one], mask[one])
    if not np.isfinite(weights).all():
        fault = "gives weights that are not finite"
    elif np.where(mask, 0, weights).any():
        fault = "gives weight to a masked slot, so a step could see the future or another episode"
    elif not np.allclose(alone, weights[one], rtol=1e-2, atol=1e-3):
        fault = (
            "depends on the order of the keys, on masked slots or on other queries, so acting and "
            "learning would disagree"
        )
    else:
        return
    raise ValueError(f"attention {name_of(make)} {fault}")


def overrides(module: nn.Module, base: type, *methods: str) -> bool:
    """Whether `module` has code of its own for any of these methods of `base`."""
    return any(
        inspect.unwrap(getattr(type(module), name)) is not inspect.unwrap(getattr(base, name))
        for name in methods
    )
