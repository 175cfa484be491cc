"""Imports point one way, through every subpackage, and no module is in a circle."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import gtrxl

ROOT = Path(gtrxl.__file__).parent
PLAIN = {
    "backend",
    "built_in",
    "compile_cache",
    "compiled",
    "console",
    "errors",
    "formats",
    "machine",
    "masks",
    "options",
    "signals",
}
PLAIN |= {"version"}
MAY_IMPORT = {
    "config": set(),
    "nn": set(),
    "data": set(),
    "ppo": set(),
    "envs": {"config"},
    "storage": {"config"},
    "tasks": {"envs"},
    "testing": {"nn", "envs", "config"},
    "algorithms": {"nn", "data", "envs", "ppo"},
    "agents": {"nn", "data", "envs", "config", "storage"},
    "training": {"nn", "data", "envs", "ppo", "config", "storage", "agents", "algorithms"},
    "runs": {"nn", "envs", "config", "storage", "agents", "training"},
    "viz": {"data", "storage", "agents", "training"},
    "study": {"envs", "config", "storage", "agents", "training", "runs", "viz"},
    "cli": {"envs", "tasks", "config", "storage", "agents", "training", "runs", "study", "viz"},
    "__main__": {"cli"},
}


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py") if name_of(path) != "gtrxl"}


def imports(path):
    """The package's modules that a file imports, be it at the top, in a function or for types."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                names = (f"{node.module}.{alias.name}", node.module)
                yield from [name for name in names if name in MODULES][:1]


GRAPH = {name: set(imports(path)) for name, path in MODULES.items()}


def test_imports_point_one_way():
    edges = [(name, other) for name, others in GRAPH.items() for other in others]
    assert ("gtrxl.training.trainer", "gtrxl.agents.agent") in edges
    assert {name.split(".")[1] for name in MODULES} == MAY_IMPORT.keys() | PLAIN
    for name, other in edges:
        package, target = name.split(".")[1], other.split(".")[1]
        assert target in {package, *PLAIN, *MAY_IMPORT.get(package, ())}, f"{name} imports {other}"
    TopologicalSorter(MAY_IMPORT).prepare()


def test_no_module_is_in_a_circle():
    TopologicalSorter(GRAPH).prepare()


def test_no_algorithm_knows_a_core():
    used = {other for name in GRAPH if ".algorithms" in name for other in GRAPH[name]}
    assert {name for name in used if name.startswith("gtrxl.nn")} == {"gtrxl.nn.distributions"}


def test_config_and_the_module_load_no_more_than_they_need():
    code = (
        "import sys, gtrxl; gtrxl.Config; assert 'jax' not in sys.modules;"
        "gtrxl.GTrXL; assert not {'gtrxl.training', 'gymnasium'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
