"""A cluster as the document of a cluster file."""

from typing import Any

import attrs

from gpumuster.model.cluster import Cluster, Node
from gpumuster.model.words import natural_key


def cluster_document(cluster: Cluster) -> dict[str, Any]:
    """Return plain values that `load_cluster` reads back as an equal cluster, but for the order of its nodes."""
    document: dict[str, Any] = {"version": 1}
    if cluster.levels is not None:
        document["levels"] = list(cluster.levels)
    document["nodes"] = [_entry(node) for node in sorted(cluster.nodes, key=lambda node: natural_key(node.name))]
    return {**document, **({"scalable": list(map(_entry, cluster.scalable))} if cluster.scalable else {})}


def _entry(node: Node) -> dict[str, Any]:
    entry = {"name": node.name, **_plain(node)}
    if node.devices == tuple(range(node.gpus)):
        entry.pop("devices", None)
    else:
        entry["devices"] = list(node.devices)
    return entry


def _plain(value: Any) -> Any:
    if attrs.has(type(value)):
        fields = ((field, getattr(value, field.name)) for field in attrs.fields(type(value)))
        return {field.name: _plain(own) for field, own in fields if own not in (field.default, {}, ())}
    if isinstance(value, dict):
        return {key: _plain(own) for key, own in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple) else value
