"""Lets a framework be imported without the GPU libraries that its placement code never calls."""

import importlib.machinery
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import ray

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def stand_in(*packages):
    """Have each of these, and every module below it, import as a mock."""

    def find_spec(name, *_):
        if any(name == package or name.startswith(f"{package}.") for package in packages):
            return importlib.machinery.ModuleSpec(name, loader, is_package=True)
        return None

    loader = SimpleNamespace(create_module=lambda spec: MagicMock(name=spec.name), exec_module=lambda module: None)
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def here():
    """Return the calling actor's node and GPUs."""
    return ray.get_runtime_context().get_node_labels()["muster/name"], tuple(map(int, ray.get_gpu_ids()))
