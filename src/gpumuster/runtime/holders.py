"""Who holds which GPU across a live cluster. No one call of Ray's tells it."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpumuster.model.amounts import GPU, WHOLE, to_units
from gpumuster.model.cluster import Node, Use
from gpumuster.runtime import ledger, notes, private, probes, topology
from gpumuster.runtime.allocator import Slots
from gpumuster.runtime.ledger import Claim
from gpumuster.runtime.topology import RayNode

_RAYLET_SECONDS = 2
_FOREIGN_PROBE_SECONDS = 5
# Ray's sums lag by a tenth of a second, so GPU that nobody claims may only just have been freed.
_SETTLE_SECONDS = 0.3

_BundleKey = tuple[str, private.BundleId]  # a bundle can move, so its node is part of the key


class Holders:
    """Remembers the GPUs of bundles, which are costly to learn and never change."""

    def __init__(self) -> None:
        self._bundle_slots: dict[_BundleKey, Slots] = {}
        self._probeable: dict[_BundleKey, int] = {}
        self._asked: set[_BundleKey] = set()
        self._unclaimed: dict[str, int] = {}
        self._seen_free: dict[str, set[int]] = {}

    def read(self, ray_nodes: Mapping[str, RayNode], idle: Mapping[str, Node]) -> dict[str, tuple[Use, ...]]:
        """Return each node's `used`, by its id."""
        settled_by = time.monotonic() + _SETTLE_SECONDS
        while True:
            available = private.available()
            # A node that has only just joined has not reported yet, and nothing can be on it.
            for node_id in ray_nodes.keys() - available.keys():
                available[node_id] = {name: to_units(total) for name, total in ray_nodes[node_id]["Resources"].items()}
            claims = self._claims(ray_nodes, available)
            unclaimed = _unclaimed(ray_nodes, available, claims)
            if unclaimed.items() <= self._unclaimed.items() or time.monotonic() > settled_by:
                break
            time.sleep(0.03)
        self._unclaimed = unclaimed
        return {
            node_id: ledger.uses(node, available[node_id], claims[node_id], self._seen_free.get(node_id, ()))
            for node_id, node in idle.items()
        }

    def saw_free(self, node_id: str, slots: Iterable[int]) -> None:
        """Note GPUs that Ray has just given out, so that no later guess puts another holder there."""
        self._seen_free.setdefault(node_id, set()).update(slots)

    def probe_bundles(self, node_ids: Collection[str]) -> bool:
        """Ask idle foreign bundles on these nodes for their GPUs, each once. Return whether there were any."""
        bundles = {
            (node_id, (group_id, index)): (node_id, private.group_handle(group_id), index, units)
            for (node_id, (group_id, index)), units in self._probeable.items()
            if node_id in node_ids and (node_id, (group_id, index)) not in self._asked
        }
        self._asked.update(bundles)
        self._bundle_slots.update(probes.bundle_slots(bundles, _FOREIGN_PROBE_SECONDS))
        return bool(bundles)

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
