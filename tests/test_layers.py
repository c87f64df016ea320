"""Imports point one way: between the packages, between the folders of each, and between modules."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# From the bottom up. Each may import only those before it.
LAYERS = {
    "": "matrixops tasks pipelines",
    "matrixops": "errors arrays arrow budget storage store job runs kernels matrix expressions graph "
    "tiling phases planning planner loop ingest algorithms sgd scoring",
    "pipelines": "summary models results fitting serving commands estimators",
}


def modules():
    paths = [path for package in LAYERS[""].split() for path in (ROOT / package).rglob("*.py")]
    return {".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in paths}


def imported(path):
    """Also inside functions, and for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


MODULES = modules()
IMPORTS = {name: set(imported(path)) for name, path in MODULES.items()}
FOLDERS = ["", *(name for name, path in MODULES.items() if path.name == "__init__.py")]


def within(folder):
    """For each module or folder directly in this one, which of the others it imports."""
    prefix, graph = f"{folder}." if folder else "", {}
    for name, found in IMPORTS.items():
        if name.startswith(prefix):
            ours = [each for each in (name, *found) if each in MODULES and each.startswith(prefix)]
            own, *others = (each.removeprefix(prefix).partition(".")[0] for each in ours)
            graph.setdefault(own, set()).update(set(others) - {own})
    return graph


@pytest.mark.parametrize("folder", LAYERS)
def test_each_layer_imports_only_those_below_it(folder):
    order, graph = LAYERS[folder].split(), within(folder)
    assert set(order) == graph.keys()
    assert not {name: above for n, name in enumerate(order) if (above := graph[name] - set(order[:n]))}


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_folder_holds_a_circle(folder):
    graph = within(folder)
    assert set(TopologicalSorter(graph).static_order()) == graph.keys() != set()


def test_no_modules_form_a_circle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) > len(MODULES)


def test_the_mathematics_and_the_estimators_import_no_luigi():
    users = {
        name for name, found in IMPORTS.items() if any(f"{each}.".startswith("luigi.") for each in found)
    }
    assert "pipelines.commands.fit" in users
    assert not {name for name in users if not name.startswith(("tasks.", "pipelines.commands."))}
