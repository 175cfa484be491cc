import os
import subprocess
import sys

import numpy as np
import pytest

from gtrxl.compiled import SharedJit


def test_functions_that_read_different_arguments_do_not_share_code():
    one, two = np.float32(1), np.float32(2)
    assert SharedJit(lambda a, b: -a)(one, two) == -1
    assert SharedJit(lambda a, b: -b)(one, two) == -2
    assert SharedJit(lambda a, b: -a)(one, np.zeros(3, np.float32)) == -1


CACHING = """
import sys, jax, gtrxl.compiled
jax.numpy.ones(2) + 1  # after which JAX believes that it has no cache
gtrxl.compiled.SharedJit(lambda x: x * 3)(1.0)
"""


@pytest.mark.parametrize(
    ("settings", "folders"),
    [
        ({}, ["gtrxl"]),
        ({"GTRXL_COMPILE_CACHE": "false"}, []),
        ({"JAX_COMPILATION_CACHE_DIR": "mine"}, ["mine"]),
    ],
)
def test_the_library_keeps_compiled_code_unless_the_user_chose(settings, folders, tmp_path):
    env = {
        k: x
        for k, x in os.environ.items()
        if k not in ("JAX_COMPILATION_CACHE_DIR", "GTRXL_COMPILE_CACHE")
    }
    env |= {"XDG_CACHE_HOME": str(tmp_path)} | settings
    subprocess.run([sys.executable, "-c", CACHING], env=env, cwd=tmp_path, check=True)
    assert sorted({path.parent.name for path in tmp_path.glob("*/*")}) == folders
