"""gymnax: classic control, bsuite, MinAtar and more."""

from inspect import signature
from typing import Any

import gymnax

from gtrxl.envs.gymnax import Gymnax
from gtrxl.envs.suites import share_out


def names() -> list[str]:
    return list(gymnax.registered_envs)


def make(name: str, /, **kwargs: Any) -> Gymnax:
    env, params = gymnax.make(name)
    arguments, changes = share_out(kwargs, signature(type(env)).parameters, vars(params))
    if arguments:
        env, params = gymnax.make(name, **arguments)
    return Gymnax(env, params.replace(**changes))
