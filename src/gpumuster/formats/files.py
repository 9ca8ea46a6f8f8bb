"""Job files and cluster files."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpumuster.formats.document import Bare, read_document
from gpumuster.model import values
from gpumuster.model.cluster import Cluster
from gpumuster.model.errors import InputError
from gpumuster.model.gang import Gang

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def load_gang(path: str | os.PathLike[str]) -> Gang:
    """Read a job file, YAML or JSON. Raises InputError, which names the file and the field."""
    return _load(path, _gang)


def load_cluster(path: str | os.PathLike[str]) -> Cluster:
    """Read a cluster file, YAML or JSON. Raises InputError, which names the file and the field."""
    return _load(path, _cluster)


def _load(path: str | os.PathLike[str], build: Callable[[dict[str, Any]], values.T]) -> values.T:
    try:
        document = read_document(Path(path))
        if not isinstance(document, dict):
            raise values.expected("a mapping of fields", document)
        # A newer file has fields that are unknown here; its version is the better complaint.
        if document.get("version") is not None:
            values.at("version", values.version, document["version"])
        return build(document)
    except InputError as error:
        raise InputError(error.cause, error.field, os.fspath(path)) from None


def _gang(document: dict[str, Any]) -> Gang:
    if "roles" not in document and isinstance(document.get("nodes"), list):
        raise InputError("is required; this looks like a cluster file", "roles")
    settings = document.get("runtime_env")
    if isinstance(settings, dict):
        typed = {key: value if key == "env_vars" else _typed(value) for key, value in settings.items()}
        document = {**document, "runtime_env": typed}
    return values.build(Gang, document)


def _cluster(document: dict[str, Any]) -> Cluster:
    if "nodes" not in document and "roles" in document:
        raise InputError("is required; this looks like a job file", "nodes")
    return values.build(Cluster, document)


def _typed(setting: Any) -> Any:
    """Give Ray's settings the types that they surely mean. `3.10` stays text: it is a version."""
    if isinstance(setting, dict):
        return {key: _typed(value) for key, value in setting.items()}
    if isinstance(setting, list):
        return [str(item) if isinstance(item, Bare) else _typed(item) for item in setting]
    if not isinstance(setting, Bare):
        return setting
    if setting.lower() in ("true", "false"):
        return setting.lower() == "true"
    return int(setting) if _INTEGER.fullmatch(setting) else str(setting)
