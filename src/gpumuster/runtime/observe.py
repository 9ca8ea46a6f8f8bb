"""Reading a live cluster: its nodes, and what is free on each GPU."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import ray

from gpumuster.formats.files import load_topology
from gpumuster.model.amounts import GPU, WHOLE
from gpumuster.model.cluster import Cluster, altered
from gpumuster.model.gang import Gang
from gpumuster.model.levels import GPU_MODEL, IN_NODE, NVLINK_DOMAIN
from gpumuster.model.plan import Plan
from gpumuster.planning.planner import plan
from gpumuster.runtime import ledger, notes, private, probes, topology
from gpumuster.runtime.allocator import Slots
from gpumuster.runtime.hardware import Hardware
from gpumuster.runtime.ledger import Claim
from gpumuster.runtime.topology import RayNode, Sources
from gpumuster.runtime.view import LiveNode, View

logger = logging.getLogger("gpumuster")

Topology = Cluster | str | os.PathLike[str] | None

_RAYLET_SECONDS = 2
_FOREIGN_PROBE_SECONDS = 5
# Ray's sums lag by a tenth of a second, so GPU that nobody claims may only just have been freed.
_SETTLE_SECONDS = 0.3

_BundleKey = tuple[str, private.BundleId]  # a bundle can move, so its node is part of the key


class Observer:
    """Looks at the cluster as often as asked, and remembers what was costly to learn."""

    def __init__(self, stated: Topology = None, *, as_ray_sees_it: bool = False) -> None:
        """`as_ray_sees_it` is for plain Ray work, which takes an unhealthy GPU like any other."""
        self._as_ray_sees_it = as_ray_sees_it
        cluster = stated if stated is None or isinstance(stated, Cluster) else load_topology(stated)
        self._stated = {node.name: node for node in cluster.nodes} if cluster else None
        self._levels = cluster.levels if cluster else None
        self._hardware = Hardware()
        self._idle: dict[str, tuple[Sources, LiveNode]] = {}
        self._has_probed = False
        self._bundle_slots: dict[_BundleKey, Slots] = {}
        self._probeable: dict[_BundleKey, int] = {}
        self._asked: set[_BundleKey] = set()
        self._unclaimed: dict[str, int] = {}
        self._seen_free: dict[str, set[int]] = {}
        self._warned: set[str] = set()
        self._last: tuple[Gang, View, Plan] | None = None

    def plan(self, gang: Gang, planner: Callable[[Gang, Cluster], Plan] = plan) -> tuple[Plan, View]:
        """Plan on the cluster as it is, probing only what the answer depends on."""
        if self._last is None:
            notes.clear_dead()
        while True:
            view = self.look()
            if self._last is None or self._last[:2] != (gang, view):
                self._last = gang, view, planner(gang, view.cluster)
            if not (self._learn_hardware(gang, self._last[2], view) or self._learn_bundles(self._last[2], view)):
                return self._last[2], view

    def saw_free(self, node_id: str, slots: Iterable[int]) -> None:
        """Note GPUs that Ray has just given out, so that no later guess puts another holder there."""
        self._seen_free.setdefault(node_id, set()).update(slots)

    def look(self) -> View:
        ray_nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self._hardware.recall(ray_nodes)
        settled_by = time.monotonic() + _SETTLE_SECONDS
        while True:
            available = private.available()
            # A node that has only just joined has not reported yet, and nothing can be on it.
            for node_id in ray_nodes.keys() - available.keys():
                available[node_id] = {
                    name: round(amount * WHOLE) for name, amount in ray_nodes[node_id]["Resources"].items()
                }
            claims = self._claims(ray_nodes, available)
            unclaimed = _unclaimed(ray_nodes, available, claims)
            if unclaimed.items() <= self._unclaimed.items() or time.monotonic() > settled_by:
                break
            time.sleep(0.03)
        self._unclaimed = unclaimed
        nodes = []
        for idle in self._describe(ray_nodes):
            used = ledger.uses(idle.node, available[idle.id], claims[idle.id], self._seen_free.get(idle.id, ()))
            unhealthy = () if self._as_ray_sees_it else idle.node.unhealthy
            nodes.append(replace(idle, node=altered(idle.node, used=used, unhealthy=unhealthy)))
        return View(tuple(nodes), self._levels)

    def _describe(self, ray_nodes: Mapping[str, RayNode]) -> list[LiveNode]:
        before, self._idle = self._idle, {}
        for node_id, name in sorted(topology.node_names(list(ray_nodes.values())).items()):
            ray_node = ray_nodes[node_id]
            stated = topology.entry_for(ray_node, name, self._stated or {})
            sources = Sources(ray_node, name, stated, self._hardware.facts.get(node_id))
            if node_id in before and before[node_id][0] == sources:
                self._idle[node_id] = before[node_id]
            else:
                node = sources.describe()
                self._idle[node_id] = (
                    sources,
                    LiveNode(node_id, ray_node["NodeManagerAddress"], node, sources.near(node)),
                )
        if self._idle != before:
            for warning in topology.doubts(
                [each for each, _ in self._idle.values()], has_file=self._stated is not None
            ):
                self._warn(warning)
        return [live for _, live in self._idle.values()]

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def _claims(
        self, ray_nodes: Mapping[str, RayNode], available: Mapping[str, Mapping[str, int]]
    ) -> dict[str, list[Claim]]:
        groups = [(group, notes.read(group)) for group in private.groups()]
        workers = private.actors()
        claims = self._tally(ray_nodes, available, groups, workers)
        # Only a raylet knows its tasks: ask those with GPU unaccounted for, or in a bundle that is not known.
        unclear = _unclaimed(ray_nodes, available, claims).keys() | {
            node_id for node_id, own in claims.items() if any(claim.unplaced for claim in own)
        }
        if not unclear:
            return claims
        tasks = private.tasks({node_id: _raylet_address(ray_nodes[node_id]) for node_id in unclear}, _RAYLET_SECONDS)
        return self._tally(ray_nodes, available, groups, [*workers, *tasks])

    def _tally(
        self,
        ray_nodes: Mapping[str, RayNode],
        available: Mapping[str, Mapping[str, int]],
        groups: Sequence[tuple[private.Group, notes.Note | None]],
        workers: Sequence[private.Worker],
    ) -> dict[str, list[Claim]]:
        claims: dict[str, list[Claim]] = {node_id: [] for node_id in ray_nodes}
        for worker in workers:
            if worker.node_id in claims:
                claims[worker.node_id].append(Claim(worker.name, worker.gpus, others=worker.others))
            for bundle_id, slots in worker.gpus_in_bundles.items():
                key = worker.node_id, bundle_id
                self._bundle_slots[key] = tuple(sorted(slots.union(self._bundle_slots.get(key, ()))))
        self._probeable = {}
        for group, note in groups:
            holder = note.holder if note else group.name or f"placement group {group.id[:8]}"
            for bundle in group.bundles:
                if bundle.node_id not in claims:
                    continue
                key, units = (bundle.node_id, (group.id, bundle.index)), bundle.resources.get(GPU, 0)
                known = note.slots[bundle.index] if note else self._bundle_slots.get(key, ())
                gpus = dict.fromkeys(known, min(units, WHOLE))
                unplaced = max(0, units - sum(gpus.values()))
                claims[bundle.node_id].append(Claim(holder, gpus, unplaced, bundle.resources))
                is_idle = private.is_idle(key[1], units, available[bundle.node_id])
                # A group of ours that has no note is steering, and is gone in a moment.
                if unplaced and is_idle and not group.name.startswith(notes.GROUP_PREFIX):
                    self._probeable[key] = units
        return claims

    def _learn_hardware(self, gang: Gang, planned: Plan, view: View) -> bool:
        """Probe the nodes whose hardware could change this plan. Return whether there were any."""
        if self._as_ray_sees_it:
            return False
        is_short = bool(planned.causes) and planned.causes[0].code == "gpu_count"
        chosen = {view.by_name[rank.node].id for rank in planned.ranks if rank.gpus}
        with_gpus = [live for live in view.nodes if live.node.devices]
        # Chosen nodes are always checked for health. If that moves the plan, all are probed, not one by one.
        has_moved = self._has_probed and self._hardware.unread(chosen)
        if (_asks_about_hardware(gang) and not is_short) or len(chosen) > 1 or has_moved:
            wanted = {live.id for live in with_gpus}
        elif planned.verdict == "fits":
            wanted = chosen
        else:
            wanted = {live.id for live in with_gpus if live.node.unhealthy}
        if self._hardware.ask(self._hardware.unread(wanted)):
            self._has_probed = True
            return True
        return self._hardware.wait_for(chosen if planned.verdict == "fits" else wanted)

    def _learn_bundles(self, planned: Plan, view: View) -> bool:
        """Probe idle foreign bundles whose GPUs could change this plan, each once. Return if there were any."""
        if planned.verdict == "fits":
            nodes = {view.by_name[rank.node].id for rank in planned.ranks if rank.gpus}
        elif planned.verdict == "never" or planned.causes[0].code == "gpu_count":
            return False
        else:
            nodes = {live.id for live in view.nodes if any(view.free_by_slot(live.id))}
        bundles = {
            key: (key[0], private.group_handle(key[1][0]), key[1][1], units)
            for key, units in self._probeable.items()
            if key[0] in nodes and key not in self._asked and len(view.by_id[key[0]].node.devices) > 1
        }
        self._asked.update(bundles)
        self._bundle_slots.update(probes.bundle_slots(bundles, _FOREIGN_PROBE_SECONDS))
        return bool(bundles)


def _asks_about_hardware(gang: Gang) -> bool:
    roles = gang.roles.values()
    levels = {*gang.together, *(level for role in roles for level in (*role.together, *role.prefer, *role.spread))}
    return not levels.isdisjoint((*IN_NODE, NVLINK_DOMAIN, GPU_MODEL)) or any(
        role.segment or role.gpu_model or role.gpu_memory or role.min_gpu_memory for role in roles
    )


def _raylet_address(ray_node: RayNode) -> str:
    host = ray_node["NodeManagerAddress"]
    return f"{f'[{host}]' if ':' in host else host}:{ray_node['NodeManagerPort']}"


def _unclaimed(
    ray_nodes: Mapping[str, RayNode], available: Mapping[str, Mapping[str, int]], claims: Mapping[str, Sequence[Claim]]
) -> dict[str, int]:
    return {
        node_id: units
        for node_id, ray_node in ray_nodes.items()
        if (units := ledger.unclaimed_gpu(topology.gpu_count(ray_node), available[node_id], claims[node_id]))
    }
