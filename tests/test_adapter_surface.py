import ast
import importlib
import sys
from pathlib import Path

import gpumuster as gm
from gpumuster import adapters

PUBLIC = {
    "slime": ["create_placement_groups"],
    "nemo_rl": ["virtual_cluster"],
    "verl": ["create_resource_pool"],
    "openrlhf": ["placement_group"],
    "skyrl": ["placement_group"],
    "vllm": ["engine_options"],
}
SOURCES = sorted(Path(adapters.__file__).parent.glob("*.py"))


def test_the_public_names():
    names = [path.stem for path in SOURCES if not path.stem.startswith("_")]
    assert {name: importlib.import_module(f"gpumuster.adapters.{name}").__all__ for name in names} == PUBLIC


def test_adapters_use_only_ray_and_the_public_api():
    allowed = {"gpumuster", "gpumuster.adapters", "gpumuster.adapters.nemo_rl"}
    for node in (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for module in [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]:
                assert module in allowed or module.partition(".")[0] in {"ray", *sys.stdlib_module_names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "gm":
            assert node.attr in gm.__all__
