"""Reading a live cluster: its nodes, and what is free on each GPU."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import ray

from gpumuster.formats.files import load_cluster
from gpumuster.model import hostlists
from gpumuster.model.amounts import GPU, WHOLE
from gpumuster.model.cluster import Cluster, Node, altered
from gpumuster.model.gang import Gang
from gpumuster.model.plan import Plan
from gpumuster.planning.planner import plan
from gpumuster.runtime import ledger, notes, private, probes, topology
from gpumuster.runtime.allocator import Slots
from gpumuster.runtime.ledger import Claim
from gpumuster.runtime.topology import RayNode
from gpumuster.runtime.view import LiveNode, View

logger = logging.getLogger("gpumuster")

Topology = Cluster | str | os.PathLike[str] | None

_RAYLET_SECONDS = 2
_FOREIGN_PROBE_SECONDS = 5
_DEVICES_SECONDS = 20
# Ray's sums lag by a tenth of a second, so GPU that nobody claims may only just have been freed.
_SETTLE_SECONDS = 0.3

# A raylet's CUDA_VISIBLE_DEVICES never changes, so each node is asked once in the life of a driver.
visible_devices: dict[str, list[str] | None] = {}

_BundleKey = tuple[str, private.BundleId]  # a bundle can move, so its node is part of the key


class Observer:
    """Looks at the cluster as often as asked, and remembers what was costly to learn."""

    def __init__(self, stated: Topology = None) -> None:
        cluster = stated if stated is None or isinstance(stated, Cluster) else load_cluster(stated)
        self._stated = {node.name: node for node in cluster.nodes} if cluster else {}
        self._levels = cluster.levels if cluster else None
        self._idle: dict[object, Node] = {}
        self._bundle_slots: dict[_BundleKey, Slots] = {}
        self._probeable: dict[_BundleKey, int] = {}
        self._asked: set[object] = set()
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
            if not self._learn_more(self._last[2], view):
                return self._last[2], view

    def saw_free(self, node_id: str, slots: Iterable[int]) -> None:
        """Note GPUs that Ray has just given out, so that no later guess puts another holder there."""
        self._seen_free.setdefault(node_id, set()).update(slots)

    def look(self) -> View:
        ray_nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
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
        for node_id, idle in self._describe(ray_nodes).items():
            used = ledger.uses(idle, available[node_id], claims[node_id], self._seen_free.get(node_id, ()))
            nodes.append(LiveNode(node_id, ray_nodes[node_id]["NodeManagerAddress"], altered(idle, used=used)))
        return View(tuple(nodes), self._levels)

    def _describe(self, ray_nodes: Mapping[str, RayNode]) -> dict[str, Node]:
        names = topology.node_names(list(ray_nodes.values()))
        keys = {node_id: (node_id, names[node_id], node_id in visible_devices) for node_id in sorted(ray_nodes)}
        if self._idle.keys() != set(keys.values()):
            stated = {node_id: self._stated.get(name) for node_id, name in names.items()}
            self._idle = {
                key: self._idle.get(key)
                or topology.describe(ray_nodes[node_id], names[node_id], stated[node_id], visible_devices.get(node_id))
                for node_id, key in keys.items()
            }
            for warning in topology.doubts(ray_nodes, names, stated if self._stated else None, visible_devices):
                self._warn(warning)
        return {node_id: self._idle[key] for node_id, key in keys.items()}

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

    def _learn_more(self, planned: Plan, view: View) -> bool:
        """Probe what could change this plan, each thing once. Return whether there was any."""
        if planned.verdict == "fits":
            guessed = unread = {view.by_name[rank.node].id for rank in planned.ranks if rank.gpus}
        else:
            is_short = planned.causes[0].code == "gpu_count"
            could_help = [live for live in view.nodes if not is_short and any(view.free_by_slot(live.id))]
            guessed = {live.id for live in could_help if planned.verdict != "never"}
            unread = {live.id for live in could_help if live.node.unhealthy or live.node.nvlink or live.node.numa}
        unread = unread - visible_devices.keys() - self._asked
        bundles = {
            key: (key[0], private.group_handle(key[1][0]), key[1][1], units)
            for key, units in self._probeable.items()
            if key[0] in guessed and key not in self._asked and len(view.by_id[key[0]].node.devices) > 1
        }
        self._asked.update(unread, bundles)
        # Devices first: that leaves a warm worker, so a foreign bundle is occupied for only a moment.
        if unread:
            visible_devices.update(probes.visible_devices(unread, _DEVICES_SECONDS))
            if silent := [view.by_id[node_id].node.name for node_id in unread - visible_devices.keys()]:
                nodes = hostlists.abridge(sorted(silent))
                self._warn(f"{nodes} did not tell which GPUs Ray was given; they are taken to be 0, 1 and so on.")
        if bundles:
            self._bundle_slots.update(probes.bundle_slots(bundles, _FOREIGN_PROBE_SECONDS))
        return bool(unread or bundles)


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
