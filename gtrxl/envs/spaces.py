"""Nested gymnasium spaces: walk them, save them as JSON, and hold values to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from gtrxl.envs.text import TextFeatures, encode_text
from gtrxl.errors import UsageError

Leaf = Any  # a Box, Discrete, MultiDiscrete or MultiBinary
SCALAR = (bool, int, float, np.bool_, np.integer, np.floating)
SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary and, to observe, Text, in any Dict or Tuple"


def children(space: Space[Any]) -> list[tuple[Any, Space[Any]]] | None:
    """The keys and parts of a Dict or a Tuple, in its own order; None for any other space."""
    if isinstance(space, Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def is_text(space: Space[Any]) -> bool:
    """Whether it is text, or a Dict or Tuple of nothing else."""
    if (parts := children(space)) is not None:
        return all(is_text(part) for _, part in parts)
    return isinstance(space, Text) or (space.dtype is not None and space.dtype.kind == "U")


def leaves(space: Space[Any], value: Any = None, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The path, the space and the part of `value` of each leaf."""
    if (parts := children(space)) is None:
        yield path, space, value
    for key, part in parts or ():
        yield from leaves(part, None if value is None else value[key], f"{path}[{key!r}]")


def build(space: Space[Any], make: Callable[..., Any], *values: Any) -> Any:
    """A value nested as `space` is, from `make(leaf, *parts)` with each value's part there."""
    if isinstance(space, Dict):
        return {key: build(s, make, *[x[key] for x in values]) for key, s in space.items()}
    if isinstance(space, Tuple):
        return tuple(build(s, make, *parts) for s, *parts in zip(space, *values, strict=True))
    return make(space, *values)


def unstack(space: Space[Any], batch: Any, size: int) -> list[Any]:
    """Each row as the space would sample it: a number where Discrete, else an array."""
    if (parts := children(space)) is None:
        return list(batch) if isinstance(space, Discrete) else [batch[i, ...] for i in range(size)]
    columns = {key: unstack(part, batch[key], size) for key, part in parts}
    rows = [{key: column[i] for key, column in columns.items()} for i in range(size)]
    return rows if isinstance(space, Dict) else [tuple(row.values()) for row in rows]


def without_text(space: Space[Any]) -> Space[Any]:
    if (parts := children(space)) is None:
        return space
    kept = [(key, without_text(part)) for key, part in parts if not is_text(part)]
    return Dict(kept) if isinstance(space, Dict) else Tuple(part for _, part in kept)


def as_read(space: Space[Any], symbols: int | None, text_features: int) -> Space[Any]:
    """With text as so many numbers, and each number of an integer Box as one of `symbols`."""
    if (parts := children(space)) is not None:
        made = [(key, as_read(part, symbols, text_features)) for key, part in parts]
        return Dict(made) if isinstance(space, Dict) else Tuple(part for _, part in made)
    if symbols and isinstance(space, Box) and np.dtype(space.dtype).kind in "iu":
        return MultiDiscrete(np.full(space.shape, symbols)) if space.shape else Discrete(symbols)
    if text_features and isinstance(space, Space) and is_text(space):
        return TextFeatures(text_features)
    return space


def batch_shape(space: Space[Any], value: Any) -> tuple[int, ...]:
    """(B,) for a batch of observations; () for one, and for what `conform` will refuse."""
    try:
        _, leaf, x = next(part for part in leaves(space, value) if not is_text(part[1]))
        shape = np.shape(_text_as_numbers(leaf, x))
    except (KeyError, IndexError, TypeError, ValueError):
        return ()
    return shape[:1] if len(shape) == len(leaf.shape) + 1 else ()


def _text_as_numbers(leaf: Leaf, value: Any) -> Any:
    """A text or a batch of them, where the leaf is one. Anything else stays as it is."""
    if isinstance(leaf, TextFeatures):
        texts = value.tolist() if isinstance(value, np.ndarray) else value
        if isinstance(texts, str):
            return encode_text(texts, *leaf.shape)
        if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
            return [encode_text(text, *leaf.shape) for text in texts]
    return value


def array_dtype(leaf: Leaf) -> np.dtype[Any]:
    """The type in which the network gets a leaf."""
    if not isinstance(leaf, Box):
        return np.dtype(np.int32)
    return np.dtype(np.uint8 if leaf.dtype == np.uint8 else np.float32)


def options(leaf: Discrete | MultiDiscrete | MultiBinary) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each of a leaf's choices, in its shape."""
    if isinstance(leaf, MultiBinary):
        return np.zeros(leaf.shape, np.int32), np.full(leaf.shape, 2, np.int32)
    sizes = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    return np.asarray(leaf.start, np.int32), np.asarray(sizes, np.int32)


def choices(space: Space[Any]) -> tuple[int, ...]:
    """The number of options of each discrete choice."""
    discrete = [leaf for _, leaf, _ in leaves(space) if not isinstance(leaf, Box)]
    return tuple(int(n) for leaf in discrete for n in options(leaf)[1].flat)


def as_array(value: Any, xp: Any) -> Any:
    """`value` as an array of real numbers, or None if it is none."""
    try:
        array = xp.asarray(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if array.dtype.kind in "OUSc" else array


def one(name: str, value: Any) -> Any:
    """`value` as a single number, which may have come in an array."""
    if isinstance(value, SCALAR):
        return value
    if (array := as_array(value, np)) is None or array.size != 1:
        shape = "" if array is None else f", of shape {array.shape}"
        raise UsageError(f"{name} is {value!r:.80}{shape}, not one number")
    return array.item()


def saturated(value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """`value` in another type. What lies beyond an integer type's range becomes its end."""
    array = np.asarray(value)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    if dtype.kind not in "iu":
        return cast
    low, high, wide = np.iinfo(dtype).min, np.iinfo(dtype).max, array.astype(np.float64)
    return np.where(wide >= high, dtype.type(high), np.where(wide <= low, dtype.type(low), cast))


def conform(
    space: Any, value: Any, batch: tuple[int, ...] = (), xp: Any = np, path: str = "the observation"
) -> Any:
    """A copy of `value` as the arrays that a network gets. What does not fit is an error."""
    if (parts := children(space)) is None:
        if (array := as_array(_text_as_numbers(space, value), xp)) is None:
            expected = "Text" if isinstance(space, TextFeatures) else space
            raise UsageError(f"{path} is {value!r:.80}, but its space is {expected}")
        if array.shape != batch + space.shape:
            raise UsageError(f"{path} has shape {array.shape}, expected {batch + space.shape}")
        dtype = array_dtype(space)
        if dtype.kind == "f" or array.dtype == dtype:
            return array.astype(dtype)
        with np.errstate(invalid="ignore"):
            whole = array.astype(dtype)
        # JAX's values are not known here, so only their type can be checked.
        if (whole != array).any() if xp is np else dtype == np.uint8 and array.dtype.kind == "f":
            raise UsageError(f"{path} holds NaN, fractions or numbers too large for {space}")
        return whole
    if isinstance(space, Dict):
        missing = [k for k, s in parts if not (isinstance(value, Mapping) and k in value)]
        if any(not is_text(space[key]) for key in missing):
            raise UsageError(f"{path} lacks the keys {missing} of its space")
    elif not hasattr(value, "__len__") or isinstance(value, Mapping) or len(value) != len(parts):
        raise UsageError(f"{path} is {value!r:.80}, expected a tuple of {len(parts)}")
    made = {
        key: conform(part, value[key], batch, xp, f"{path}[{key!r}]")
        for key, part in parts
        if not is_text(part)
    }
    return made if isinstance(space, Dict) else tuple(made.values())


def conform_rows(space: Any, rows: Sequence[Any]) -> Any:
    """`conform` for a batch that comes as a list of its rows."""
    try:
        return conform(space, build(space, lambda _, *column: column, *rows), (len(rows),))
    except (UsageError, LookupError, TypeError, ValueError):
        pass  # one row at a time is slower, but its message is plainer
    conformed = [conform(space, row) for row in rows]
    return build(without_text(space), lambda _, *column: np.stack(column), *conformed)


def to_json(space: Space[Any], path: str) -> dict[str, Any]:
    """Describe a space. An unsupported one is an error that names `path`."""
    if not isinstance(space, Space):
        kind = f"{type(space).__module__}.{type(space).__name__}"
        raise UsageError(f"{path} is a {kind}, but must be one of gymnasium.spaces")
    if (parts := children(space)) is not None:
        keys = [key for key, _ in parts]
        if not any(all(isinstance(key, kind) for key in keys) for kind in (str, int)):
            raise UsageError(f"{path} has the keys {keys}: make them all text, or all Python ints")
        described = [[key, to_json(part, f"{path}[{key!r}]")] for key, part in parts]
        return {"type": "Dict" if isinstance(space, Dict) else "Tuple", "spaces": described}
    if is_text(space):
        return {"type": "Text"}
    if isinstance(space, TextFeatures):
        return {"type": "Text", "features": space.shape[0]}
    if isinstance(space, Box):
        low, high = _bound_to_json(space.low), _bound_to_json(space.high)
        shape, dtype = list(space.shape), str(space.dtype)
        return {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, Discrete | MultiDiscrete):
        if not (abs(np.float64(space.start)) + options(space)[1] < 2**31).all():
            raise UsageError(f"{path} is {space}, but choices must fit in 32-bit integers")
        start, n = (x.tolist() for x in options(space))
        kind = "Discrete" if isinstance(space, Discrete) else "MultiDiscrete"
        return {"type": kind, "n": n, "start": start, "dtype": str(space.dtype)}
    raise UsageError(f"{path} is a {type(space).__name__}; the supported spaces are {SUPPORTED}")


def from_json(data: Mapping[str, Any]) -> Space[Any]:
    match data["type"]:
        case "Dict":
            return Dict([(key, from_json(part)) for key, part in data["spaces"]])
        case "Tuple":
            return Tuple(from_json(part) for _, part in data["spaces"])
        case "Text":
            return TextFeatures(data["features"]) if "features" in data else Text(1)
        case "Box":
            shape, dtype = tuple(data["shape"]), data["dtype"]
            low, high = (np.full(shape, np.array(data[k], dtype)) for k in ("low", "high"))
            return Box(low, high, shape, dtype)
        case "MultiBinary":
            return MultiBinary(data["shape"])
        case "Discrete":
            return Discrete(data["n"], start=data["start"], dtype=data["dtype"])
    return MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])


def _bound_to_json(bound: np.ndarray) -> Any:
    """One value if all are alike, and infinities as text, since JSON has none."""
    if bound.size and (bound == bound.flat[0]).all():
        bound = np.asarray(bound.flat[0])
    return np.where(np.isinf(bound), bound.astype(str), bound.astype(object)).tolist()
