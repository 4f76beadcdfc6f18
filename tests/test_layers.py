"""Imports point down only."""

import ast
from pathlib import Path

import pytest

import distglm

BASE = {"errors", "settings"}
ALLOWED = {
    "kernels": {"kernels", "errors"},
    "storage": {"storage", *BASE},
    "engine": {"engine", "kernels", "storage", *BASE},
    "model": {"model", "engine", "kernels", "storage", "geometry", "__version__", *BASE},
}
UNKNOWN_TO = {
    "kernels": {"dask", "distributed", "xarray", "pandas", "zarr"},
    "engine": {"xarray", "formulaic"},
}


def imports(layer):
    for path in (Path(distglm.__file__).parent / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("layer", ALLOWED)
def test_imports_point_down(layer):
    found = list(imports(layer))
    assert {parts[1] for parts in found if parts[0] == "distglm"} <= ALLOWED[layer]
    assert not {parts[0] for parts in found} & UNKNOWN_TO.get(layer, set())


def test_file_formats_know_no_statistics():
    assert not {parts[1] for parts in imports("formats") if parts[0] == "distglm"} & {
        "model",
        "kernels",
        "cli",
    }
