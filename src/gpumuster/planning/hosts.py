"""A cluster in the planner's terms: what is free on each node, in the order that ranks follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from gpumuster.model.amounts import WHOLE
from gpumuster.model.cluster import Cluster, Groups, Node, Scalable, altered, capacity, free_gpu, held
from gpumuster.model.levels import GPU_MODEL, IN_NODE, NODE, NUMA, NVLINK, NVLINK_DOMAIN
from gpumuster.model.words import natural_key
from gpumuster.planning.job import Job


@dataclass(frozen=True, eq=False)
class Stock:
    """What a node has to give. Like nodes share one object, so work on it is done once for them all."""

    free: Mapping[int, int]  # by GPU index, in the order of `devices`
    unhealthy: tuple[int, ...]
    nvlink: Groups
    numa: Groups
    links: tuple[str, ...]
    gpu_model: str | None
    gpu_memory: int | None
    spare: Mapping[str, int]  # a resource without a limit is left out
    unverified: bool
    stacked: frozenset[int] = frozenset()  # GPUs that hold stacking ranks of this gang

    @cached_property
    def _groups(self) -> dict[str, dict[int, int]]:
        return {
            level: {gpu: number for number, group in enumerate(groups) for gpu in group}
            for level, groups in ((NVLINK, self.nvlink), (NUMA, self.numa))
        }

    def group_of(self, level: str, gpu: int) -> int | None:
        return self._groups[level].get(gpu)

    def span_of(self, level: str, gpu: int) -> int:
        """Return the GPU's unit for ranking: a node with no groups is one, as is a GPU outside all of them."""
        groups = self._groups[level]
        return groups.get(gpu, -1 - gpu) if groups else 0

    def healthy_free(self) -> dict[int, int]:
        return {gpu: free for gpu, free in self.free.items() if gpu not in self.unhealthy}


@dataclass(eq=False, slots=True)
class Host:
    node: Node
    stock: Stock
    position: int  # by `topo_rank`, then by name

    def unit(self, level: str) -> str | None:
        """Return the unit of `node` or a wider level that this is in."""
        if level == NODE:
            return self.node.name
        return self.node.gpu_model if level == GPU_MODEL else self.node.topology.get(level)

    def span(self, level: str) -> Hashable:
        """Return the unit for ranking, where a node with no value is its own."""
        return self.unit(level) or self.position

    def gpu_unit(self, level: str, gpu: int | None) -> Hashable | None:
        """Return the unit, of any level, that one of its GPUs is in."""
        if level not in IN_NODE:
            return self.unit(level)
        group = None if gpu is None else self.stock.group_of(level, gpu)
        return None if group is None else (self.position, group)


Seat = tuple[int, ...]  # the GPUs of one slot
Load = dict[Host, list[Seat]]  # where a batch's slots are
Seating = dict[str, list[tuple[Host, Seat]]]  # where each role's ranks are, in rank order


def hosts_of(nodes: Iterable[Node], job: Job, *, idle: bool = False) -> list[Host]:
    """Return the nodes with what is free on them now, or once every holder has ended."""
    resources = job.resources
    stocks: dict[Hashable, Stock] = {}
    hosts: list[Host] = []
    for node in sorted(nodes, key=_place_in_line):
        in_use = node.used and not idle
        key = (
            node.devices,
            node.unhealthy,
            node.nvlink,
            node.numa,
            node.links,
            node.gpu_model,
            node.gpu_memory,
            isinstance(node, Scalable) and node.unverified,
            node.cpu,
            node.memory,
            (node.resources and tuple(map(node.resources.get, resources))) or None,
            (tuple(free_gpu(node).values()), tuple(_spare(node, resources).values())) if in_use else None,
        )
        if key not in stocks:
            stocks[key] = _stock(node if in_use else altered(node, used=()), resources)
        hosts.append(Host(node, stocks[key], len(hosts)))
    return hosts


def _place_in_line(node: Node) -> tuple[bool, int, list[str], str]:
    return node.topo_rank is None, node.topo_rank or 0, natural_key(node.name), node.name


def _spare(node: Node, resources: Sequence[str]) -> dict[str, int]:
    spare = {name: total for name in resources if (total := capacity(node, name)) is not None}
    for use in node.used:
        for name, units in held(use).items():
            if name in spare:
                spare[name] -= units
    return spare


def _stock(node: Node, resources: Sequence[str]) -> Stock:
    return Stock(
        free=free_gpu(node),
        unhealthy=node.unhealthy,
        nvlink=node.nvlink,
        numa=node.numa,
        links=node.links,
        gpu_model=node.gpu_model,
        gpu_memory=node.gpu_memory,
        spare=_spare(node, resources),
        unverified=isinstance(node, Scalable) and node.unverified,
    )


def gpu_totals(hosts: Iterable[Host]) -> tuple[int, int]:
    """Return the units of healthy GPU that are registered, and that are free."""
    stocks = Counter(host.stock for host in hosts)
    return (
        sum(times * WHOLE * len(stock.healthy_free()) for stock, times in stocks.items()),
        sum(times * sum(stock.healthy_free().values()) for stock, times in stocks.items()),
    )


def nodes_to_come(cluster: Cluster, job: Job) -> list[Node]:
    """Return as many copies of each `scalable` entry as the gang could use."""
    ranks = sum(ask.ranks for ask in job.asks)
    return [_copy(entry, number, job) for entry in cluster.scalable for number in range(min(entry.count, ranks))]


def _copy(entry: Scalable, number: int, job: Job) -> Node:
    # No real name holds a control character, so a copy is never taken for a node that is there.
    name = f"{entry.name}\0{number}"
    if not entry.unverified:
        return altered(entry, name=name)
    # What an unverified entry does not state is taken to be whatever suits the job.
    topology = {level: name for ask in job.asks for level in ask.spread}
    for batch in job.batches:
        for level, run in batch.outer_runs:
            most = batch.spread.get(level)
            nodes = max(1, run // max(1, batch.spread.get(NODE, len(entry.devices)))) if most else None
            topology[level] = f"\0{number // nodes}" if nodes else "\0"
    everything = (entry.devices,)
    return altered(
        entry,
        name=name,
        topology={**topology, **entry.topology},
        nvlink=entry.nvlink or everything,
        numa=entry.numa or everything,
    )


def name_of(node: Node) -> str:
    """Return the name by which a job refers to a node, or to the `scalable` entry of a copy."""
    return node.name.partition("\0")[0]


def ranked_levels(cluster: Cluster) -> list[str]:
    """Return the levels above the node, widest first."""
    if cluster.levels is not None:
        return list(reversed(cluster.levels))
    paths = Counter(tuple(node.topology.items()) for node in (*cluster.nodes, *cluster.scalable))
    topologies = [(dict(path), times) for path, times in paths.items()]
    levels = sorted({level for topology, _ in topologies for level in topology})
    # A level is wider than another if it has fewer units among the nodes that have both.
    wider_than = Counter[str]()
    for one, other in permutations(levels, 2):
        both = [topology for topology, _ in topologies if one in topology and other in topology]
        wider_than[one] += len({each[one] for each in both}) < len({each[other] for each in both})

    def width(level: str) -> tuple[int, float, bool]:
        nodes = sum(times for topology, times in topologies if level in topology)
        units = {topology[level] for topology, _ in topologies if level in topology}
        return wider_than[level], nodes / len(units), level != NVLINK_DOMAIN

    return sorted(levels, key=width, reverse=True)
