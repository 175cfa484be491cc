"""Compiled code is kept between processes, in JAX's persistent cache."""

import os
from pathlib import Path

SWITCH = "GTRXL_COMPILE_CACHE"  # "false" in the environment turns it off, in child processes too


def enable() -> None:
    """Cache in ~/.cache/gtrxl from now on, unless the user has a cache or wants none."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    is_off = os.environ.get(SWITCH, "").lower() in ("false", "0")
    if is_off or jax.config.values["jax_compilation_cache_dir"]:
        return
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gtrxl")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError:  # a read-only home is no reason not to train
        return
    settings = {
        "jax_compilation_cache_dir": str(path),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
        "jax_compilation_cache_max_size": 2**30,
    }
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX looks for its cache once, when it first compiles
