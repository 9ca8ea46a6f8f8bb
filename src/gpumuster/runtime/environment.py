"""The variables that tell a rank who it is: torchrun's, per role, and our own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from gpumuster.model.gang import address_variable
from gpumuster.model.plan import PlannedRank
from gpumuster.runtime import probes
from gpumuster.runtime.view import LiveNode


class Rendezvous:
    """Where each role's ranks meet. Ports are found on first use, as many programs bring their own."""

    def __init__(self, first_nodes: Mapping[str, LiveNode]) -> None:
        self._node_ids = {role: node.id for role, node in first_nodes.items()}
        self._addresses = {role: node.address for role, node in first_nodes.items()}

    @cached_property
    def _ports(self) -> dict[str, int]:
        found = probes.free_ports(Counter(self._node_ids.values()))
        return {role: found[node_id].pop() for role, node_id in self._node_ids.items()}

    def __getstate__(self) -> dict[str, Any]:
        # Copies must agree on the ports.
        return {**self.__dict__, "_ports": self._ports}

    def variables(self, role: str) -> dict[str, str]:
        return {
            "MASTER_ADDR": self._addresses[role],
            "MASTER_PORT": str(self._ports[role]),
            **{address_variable(name): address for name, address in self._addresses.items()},
        }


@dataclass(frozen=True)
class Standing:
    """A rank's place among the ranks of its role."""

    planned: PlannedRank
    world_size: int
    node_rank: int
    local_rank: int
    local_world_size: int

    def variables(self, *, sees_only_its_own: bool) -> dict[str, str]:
        values = {
            "RANK": self.planned.rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": 0 if sees_only_its_own else self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "GROUP_RANK": self.node_rank,
            "NODE_RANK": self.node_rank,
            "MUSTER_ROLE": self.planned.role,
            "MUSTER_NODE": self.planned.node,
            "MUSTER_LOCAL_RANK": self.local_rank,
            "MUSTER_GPUS": ",".join(map(str, self.planned.gpus)),
        }
        return {name: str(value) for name, value in values.items()}


def standings(ranks: Sequence[PlannedRank]) -> Iterator[Standing]:
    """Yield the standing of each rank of one role, given in rank order."""
    for node_rank, (_, on_node) in enumerate(groupby(ranks, key=lambda rank: rank.node)):
        local = list(on_node)
        for local_rank, rank in enumerate(local):
            yield Standing(rank, len(ranks), node_rank, local_rank, len(local))
