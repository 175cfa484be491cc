import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)
# The tests are compile-bound, and these flags make compiling several times as fast.
QUICK = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
QUICK += ["--xla_cpu_parallel_codegen_split_count=1", "--xla_cpu_use_fusion_emitters=false"] * (
    jax.__version_info__ < (0, 11)
)
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))
jax.config.update("jax_traceback_in_locations_limit", 0)
os.environ.setdefault("FLAX_PROFILE", "false")  # naming each call for a profiler slows tracing
gc.set_threshold(100_000, 50, 100)  # tracing makes many objects, and few that are garbage

settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# These files come first, so that no worker is left alone with one at the end.
SLOW = ("test_notebooks", "test_examples", "training/", "study/test_sweep", "agents/", "formats")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not any(name in item.nodeid.partition("::")[0] for name in SLOW))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """The tests, their workers and the commands that they start share compiled code."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["XDG_CACHE_HOME"] = str(cache)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def _forget_compiled_code():
    """Thousands of compiled functions would exhaust the process's 65,530 memory maps."""
    yield
    maps = Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
