"""Text as numbers, with no vocabulary to build and no limit on its length."""

import hashlib
import re
from functools import lru_cache
from itertools import pairwise

import numpy as np
from gymnasium.spaces import Box


class TextFeatures(Box):
    """The space of what `encode_text` gives."""

    def __init__(self, features: int):
        super().__init__(-np.inf, np.inf, (features,), np.float32)


def encode_text(text: str, features: int = 128) -> np.ndarray:
    """The vector that an agent sees for a text, by feature hashing.

    The tokens are the words, the other characters but for spaces, and each two neighbours among
    those, joined by a space. A token stands for the first `features` bits of its SHAKE-128 hash,
    as -1 and 1. Their sum is divided by the square root of their number.
    """
    return _encoded(str(text), features).copy()


@lru_cache(maxsize=4096)
def _encoded(text: str, features: int) -> np.ndarray:
    words = re.findall(r"\w+|\S", text)
    tokens = words + [" ".join(pair) for pair in pairwise(words)]
    total = np.zeros(features, np.float32)
    for token in tokens:
        digest = hashlib.shake_128(token.encode(errors="replace")).digest(features)
        total += 2.0 * np.unpackbits(np.frombuffer(digest, np.uint8))[:features] - 1
    return total / max(len(tokens), 1) ** 0.5
