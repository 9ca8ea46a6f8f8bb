"""Somebody else's placement group as a gang, so that the planner can explain it."""

from collections.abc import Mapping, Sequence

import attrs

from gpumuster.model import words
from gpumuster.model.amounts import CPU, GPU, MEMORY, from_units
from gpumuster.model.cluster import Cluster, Node, altered
from gpumuster.model.gang import Gang, Role
from gpumuster.model.levels import NODE
from gpumuster.model.plan import Plan
from gpumuster.planning.planner import plan
from gpumuster.runtime.private import GroupBundle

# Each node has one of these, and each bundle of a STRICT_SPREAD group takes it.
_OWN_NODE = "STRICT_SPREAD place"


def selects(selector: Mapping[str, str], node: Node) -> bool:
    return all((node.labels.get(key) in _choices(text)) != text.startswith("!") for key, text in selector.items())


def _choices(expression: str) -> list[str]:
    listed = expression.removeprefix("!")
    if listed.startswith("in(") and listed.endswith(")"):
        return [choice.strip() for choice in listed[3:-1].split(",")]
    return [listed]


class GroupDemand:
    def __init__(self, bundles: Sequence[GroupBundle], strategy: str) -> None:
        self.strategy = strategy
        self.count = len(bundles)
        kinds: dict[object, list[GroupBundle]] = {}
        for bundle in bundles:
            key = frozenset(bundle.resources.items()), frozenset(bundle.selector.items())
            kinds.setdefault(key, []).append(bundle)
        self.kinds = list(kinds.values())

    def as_gang(self, nodes: Sequence[Node]) -> Gang:
        """Return a gang with a role for each kind of bundle."""
        roles = {}
        for alike in self.kinds:
            indices = words.ranges(bundle.index for bundle in alike)
            roles[f"bundle {indices if len(indices) < 24 else indices[:20] + '...'}"] = self._role(alike, nodes)
        return Gang(roles=roles, together={NODE: "all"} if self.strategy == "STRICT_PACK" else {})

    def _role(self, alike: Sequence[GroupBundle], nodes: Sequence[Node]) -> Role:
        asked = {name: from_units(units) for name, units in alike[0].resources.items()}
        negated = {key: text for key, text in alike[0].selector.items() if text.startswith("!")}
        labels = {key: _choices(text) for key, text in alike[0].selector.items() if key not in negated}
        allowed = [node.name for node in nodes if selects(negated, node)] if negated else []
        if not allowed:
            # A negation that rules every node out stands as a value that no node has.
            labels.update({key: [text] for key, text in negated.items()})
        return Role(
            ranks=len(alike),
            gpu=asked.pop(GPU, 0),
            cpu=asked.pop(CPU, 0),
            memory=int(asked.pop(MEMORY, 0)),
            resources=asked,
            labels=labels,
            nodes=allowed or None,
            spread={NODE: 1} if self.strategy == "STRICT_SPREAD" else {},
            stack=True,  # Ray lets any bundles share a GPU
        )

    def plan(self, gang: Gang, cluster: Cluster) -> Plan:
        if self.strategy != "STRICT_SPREAD" or len(gang.roles) == 1:
            return plan(gang, cluster)
        # No rule of a gang keeps ranks of different roles on different nodes, but a resource can.
        roles = {
            name: attrs.evolve(role, resources={**role.resources, _OWN_NODE: 1}, spread={})
            for name, role in gang.roles.items()
        }
        nodes = [altered(node, resources={**node.resources, _OWN_NODE: 1}) for node in cluster.nodes]
        planned = plan(attrs.evolve(gang, roles=roles), attrs.evolve(cluster, nodes=nodes))
        text = f"STRICT_SPREAD needs a node of its own for each of {self.count} bundles, and too few have room."
        causes = [
            attrs.evolve(cause, code="topology", text=text) if f"1 {_OWN_NODE}" in cause.text else cause
            for cause in planned.causes
        ]
        return attrs.evolve(planned, causes=tuple({cause.text: cause for cause in causes}.values()))
