"""What a Ray node is: its name, hardware and place in the topology, from the first source that knows."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpumuster.model import hostlists, limits, words
from gpumuster.model.amounts import CPU, GPU, MEMORY, from_units
from gpumuster.model.cluster import Node
from gpumuster.model.errors import InputError
from gpumuster.model.levels import GPU_MODEL, IN_NODE, NODE, NVLINK_DOMAIN, is_known
from gpumuster.runtime.allocator import truncated

LABEL_PREFIX = "muster/"
NAME_LABEL = f"{LABEL_PREFIX}name"
_TOPO_RANK = "topo_rank"
_NOT_LEVELS = {"name", _TOPO_RANK, GPU_MODEL, NODE, *IN_NODE}
_DOMAIN_LABELS = ("ray.io/gpu-domain", "nvidia.com/gpu.clique")
_MODEL_LABELS = (f"{LABEL_PREFIX}{GPU_MODEL}", "nvidia.com/gpu.product", "ray.io/accelerator-type")
_NEMO_DOMAIN = "nvlink_domain_"

RayNode = Mapping[str, Any]  # an entry of ray.nodes()


def fit_for_a_name(text: str) -> str:
    return words.printable(text).strip()[: limits.NAME_LENGTH - 16] or "unnamed"


def node_names(ray_nodes: Sequence[RayNode]) -> dict[str, str]:
    """Return a name for each node id. Nodes that would share one get the start of their id after it."""
    wanted = {
        node["NodeID"]: _one_host(node["Labels"].get(NAME_LABEL) or node["NodeManagerHostname"]) for node in ray_nodes
    }
    uses = Counter(wanted.values())
    return {node_id: name if uses[name] == 1 else f"{name}-{node_id[:8]}" for node_id, name in wanted.items()}


def _one_host(text: str) -> str:
    name = fit_for_a_name(text)
    with contextlib.suppress(InputError):
        if hostlists.expand(name, room=1) == [name]:
            return name
    return name.translate(str.maketrans("[],", "___"))


def gpu_count(ray_node: RayNode) -> int:
    return int(ray_node["Resources"].get(GPU, 0))


def domain_source(ray_node: RayNode, stated: Node | None) -> tuple[str, str] | None:
    """Return the node's NVLink domain and where that came from."""
    labels = ray_node["Labels"]
    advertised = [name[len(_NEMO_DOMAIN) :] for name in ray_node["Resources"] if name.startswith(_NEMO_DOMAIN)]
    sources = [
        (stated.topology.get(NVLINK_DOMAIN, "") if stated else "", "the topology file"),
        *((labels.get(key, ""), f"the label {key}") for key in (LABEL_PREFIX + NVLINK_DOMAIN, *_DOMAIN_LABELS)),
        (advertised[0] if len(advertised) == 1 else "", f"{_NEMO_DOMAIN}* resources"),
    ]
    return next((source for source in sources if is_known(source[0])), None)


def devices_of(ray_node: RayNode, stated: Node | None, visible: Sequence[str] | None) -> tuple[int, ...] | None:
    """Return the GPU index of each of Ray's slots, or None if the file's GPUs cannot be matched to them."""
    count = gpu_count(ray_node)
    given = [device.strip() for device in visible or ()][:count]
    if len(set(given)) == count and all(device.isdecimal() and int(device) < limits.GPUS_PER_NODE for device in given):
        return tuple(map(int, given))
    if stated is None or not stated.gpus:
        return tuple(range(count))
    return stated.devices if len(stated.devices) == count else None


def describe(ray_node: RayNode, name: str, stated: Node | None, visible: Sequence[str] | None) -> Node:
    """Return the node, idle. `stated` is its entry in the topology file; amounts always come from Ray."""
    labels, resources = ray_node["Labels"], ray_node["Resources"]
    known = stated or Node(name=name)
    devices = devices_of(ray_node, stated, visible)
    # Links mean nothing if the file's GPUs may be other ones, but a GPU that may be sick is still avoided.
    nvlink, numa = ((), ()) if devices is None else (known.nvlink, known.numa)
    devices = tuple(range(gpu_count(ray_node))) if devices is None else devices
    levels = {
        fit_for_a_name(key[len(LABEL_PREFIX) :]): fit_for_a_name(value)
        for key, value in labels.items()
        if key.startswith(LABEL_PREFIX) and key[len(LABEL_PREFIX) :] not in _NOT_LEVELS and is_known(value)
    }
    domain = domain_source(ray_node, stated)
    return Node(
        name=name,
        gpus=max(known.gpus, *(index + 1 for index in (-1, *devices, *known.devices))),
        devices=devices,
        gpu_model=known.gpu_model or next((labels[key] for key in _MODEL_LABELS if labels.get(key)), None),
        gpu_memory=known.gpu_memory,
        unhealthy=known.unhealthy,
        cpu=from_units(truncated(resources.get(CPU, 0))),
        memory=int(resources.get(MEMORY, 0)),
        resources={
            key: from_units(truncated(amount))
            for key, amount in resources.items()
            if key not in (CPU, GPU, MEMORY, "cpu", "gpu") and key == fit_for_a_name(key)
        },
        labels={**{fit_for_a_name(key): value for key, value in labels.items()}, **known.labels},
        topology={**levels, **known.topology, **({NVLINK_DOMAIN: fit_for_a_name(domain[0])} if domain else {})},
        topo_rank=_topo_rank(ray_node) if known.topo_rank is None else known.topo_rank,
        nvlink=nvlink,
        numa=numa,
    )


def _topo_rank(ray_node: RayNode) -> int | None:
    label = ray_node["Labels"].get(LABEL_PREFIX + _TOPO_RANK, "")
    if label.isdecimal() and len(label) < 18:
        return int(label)
    return int(ray_node["Resources"][_TOPO_RANK]) if _TOPO_RANK in ray_node["Resources"] else None


def doubts(
    ray_nodes: Mapping[str, RayNode],
    names: Mapping[str, str],
    stated: Mapping[str, Node | None] | None,
    visible: Mapping[str, Sequence[str] | None],
) -> Iterator[str]:
    """Yield warnings about sources that do not agree. `stated` is None without a topology file."""
    entries = stated or dict.fromkeys(ray_nodes)
    if stated and not any(stated.values()):
        present = hostlists.abridge(sorted(names.values(), key=words.natural_key))
        yield f"The topology file names none of the cluster's nodes, which are {present}."
    by_source: dict[str, list[str]] = {}
    for node_id, ray_node in ray_nodes.items():
        if domain := domain_source(ray_node, entries[node_id]):
            by_source.setdefault(domain[1], []).append(names[node_id])
    if len(by_source) > 1:
        sources = "; ".join(
            f"{source} for {hostlists.abridge(sorted(nodes))}" for source, nodes in sorted(by_source.items())
        )
        yield f"NVLink domains come from mixed sources, which may spell one rack in two ways: {sources}."
    unmatched = [
        names[node_id]
        for node_id in visible.keys() & ray_nodes.keys()
        if devices_of(ray_nodes[node_id], entries[node_id], visible[node_id]) is None
    ]
    if unmatched:
        where = hostlists.abridge(sorted(unmatched))
        yield f"The topology file and Ray disagree on the number of GPUs on {where}; its links there are ignored."
