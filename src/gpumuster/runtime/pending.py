"""Waiting for anybody's placement group, and saying why it is not ready."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs
import ray
from ray.util.placement_group import PlacementGroup

from gpumuster.model import hostlists, words
from gpumuster.model.amounts import CPU, GPU, MEMORY, WHOLE, from_units
from gpumuster.model.cluster import Cluster, Node, altered, capacity, free_gpu, held
from gpumuster.model.errors import InputError, PlacementError
from gpumuster.model.gang import Gang, Role
from gpumuster.model.levels import NODE
from gpumuster.model.plan import Cause, Plan
from gpumuster.planning.planner import plan
from gpumuster.runtime import private
from gpumuster.runtime.allocator import replay
from gpumuster.runtime.connect import ensure_connected
from gpumuster.runtime.observe import Observer
from gpumuster.runtime.private import Group, GroupBundle
from gpumuster.runtime.topology import fit_for_a_name
from gpumuster.runtime.waiting import Wait

# A group that has room is ready well within this, and is not worth a message.
_FIRST_CHANCE = 0.2
# Ray looks at a pending group again about once a second.
_RAYS_RETRY = 2.5
# Each node has one of these, and each bundle of a STRICT_SPREAD group takes it.
_OWN_NODE = "STRICT_SPREAD place"
_TRAPS_TRIED = 8


def wait(pg: PlacementGroup, timeout: float | None = None, log_every: float = 30) -> PlacementGroup:
    """Return the group once it is ready, as `ray.get(pg.ready())` does, and log why it is not.

    Raises PlacementError after `timeout` seconds, or if the group is removed. The group is left as it is.
    """
    if not isinstance(pg, PlacementGroup):
        raise InputError(f"expected a Ray placement group, found {type(pg).__name__}", "pg")
    ensure_connected()
    if pg.is_empty:
        return pg
    name = ray.util.placement_group_table(pg).get("name")
    subject = f"Placement group {fit_for_a_name(name) if name else pg.id.hex()[:8]}"
    waiting = Wait(subject, timeout=timeout, log_every=log_every)
    observer, pause = Observer(), _FIRST_CHANCE
    last, refused_at = Plan(verdict="unknown"), None
    while not _becomes_ready(pg, pause):
        group = next((group for group in private.groups() if group.id == pg.id.hex()), None)
        if group is None:
            raise PlacementError(f"{subject} has been removed, so it will never be ready.", last)
        gang, cluster, explained = _explain(group, observer)
        if _state(pg) == "CREATED":
            break
        if explained.verdict not in ("fits", "stuck"):
            last, refused_at = explained, time.monotonic()
        elif refused_at is None or time.monotonic() > refused_at + _RAYS_RETRY:
            last = explained
        pause = waiting.go_on(
            last, gang, cluster, "There is room, and Ray has not placed it yet." * (last.verdict == "fits")
        )
    waiting.end()
    return pg


def _state(pg: PlacementGroup) -> str:
    return str(ray.util.placement_group_table(pg).get("state"))


def _becomes_ready(pg: PlacementGroup, seconds: float) -> bool:
    pause, give_up = 0.002, time.monotonic() + seconds
    while _state(pg) != "CREATED":
        if (left := give_up - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(pause * 2, 0.1)
    return True


def _explain(group: Group, observer: Observer) -> tuple[Gang | None, Cluster, Plan]:
    bundles = [bundle for bundle in group.bundles if bundle.node_id is None] or group.bundles
    cluster = observer.look().cluster
    try:
        gang = _as_gang(bundles, group.strategy, cluster.nodes)
    except InputError as error:
        cause = Cause(code="search_budget", text=f"Its bundles are beyond what can be planned: {error}.")
        return None, cluster, Plan(verdict="unknown", causes=(cause,))
    planned, view = observer.plan(gang)
    cluster = view.cluster
    if planned.verdict == "fits" and group.strategy == "STRICT_SPREAD" and len(gang.roles) > 1:
        planned = _one_to_a_node(gang, cluster)
    if planned.verdict == "fits":
        planned = _stuck(bundles, group.strategy, cluster, planned) or planned
    return gang, cluster, planned


def _selects(selector: Mapping[str, str], node: Node) -> bool:
    return all(
        (node.labels.get(key) in _choices(expression)) != expression.startswith("!")
        for key, expression in selector.items()
    )


def _choices(expression: str) -> list[str]:
    listed = expression.removeprefix("!")
    if listed.startswith("in(") and listed.endswith(")"):
        return [choice.strip() for choice in listed[3:-1].split(",")]
    return [listed]


def _as_gang(bundles: Sequence[GroupBundle], strategy: str, nodes: Sequence[Node]) -> Gang:
    """Return a gang with a role for each kind of bundle. Ray lets any bundles share a GPU."""
    kinds: dict[object, list[GroupBundle]] = {}
    for bundle in bundles:
        kinds.setdefault((frozenset(bundle.resources.items()), frozenset(bundle.selector.items())), []).append(bundle)
    roles = {}
    for alike in kinds.values():
        asked, selector = ({name: from_units(units) for name, units in alike[0].resources.items()}, alike[0].selector)
        negated = {key: expression for key, expression in selector.items() if expression.startswith("!")}
        allowed = [node.name for node in nodes if _selects(negated, node)] if negated else None
        indices = words.ranges(bundle.index for bundle in alike)
        roles[f"bundle {indices if len(indices) < 24 else indices[:20] + '...'}"] = Role(
            ranks=len(alike),
            gpu=asked.pop(GPU, 0),
            cpu=asked.pop(CPU, 0),
            memory=int(asked.pop(MEMORY, 0)),
            resources=asked,
            # Where a negation rules every node out, it stands as a value that no node has.
            labels={
                key: [text] if key in negated else _choices(text)
                for key, text in selector.items()
                if key not in negated or not allowed
            },
            nodes=allowed or None,
            spread={NODE: 1} if strategy == "STRICT_SPREAD" else {},
            stack=True,
        )
    return Gang(roles=roles, together={NODE: "all"} if strategy == "STRICT_PACK" else {})


def _one_to_a_node(gang: Gang, cluster: Cluster) -> Plan:
    """No rule of a gang keeps ranks of different roles on different nodes, but a resource can."""
    roles = {name: attrs.evolve(role, resources={**role.resources, _OWN_NODE: 1}) for name, role in gang.roles.items()}
    nodes = [altered(node, resources={**node.resources, _OWN_NODE: 1}) for node in cluster.nodes]
    planned = plan(attrs.evolve(gang, roles=roles), attrs.evolve(cluster, nodes=nodes))
    count = sum(role.ranks for role in gang.roles.values())
    text = f"STRICT_SPREAD needs a node of its own for each of {count} bundles, and too few nodes have room."
    causes = [
        attrs.evolve(cause, code="topology", text=text) if _OWN_NODE in cause.text else cause
        for cause in planned.causes
    ]
    return attrs.evolve(planned, causes=tuple({cause.text: cause for cause in causes}.values()))


def _by_sums(bundles: Sequence[GroupBundle], node: Node, strategy: str) -> list[GroupBundle]:
    """Return the bundles that Ray, which only adds amounts up, would send to this node, in list order."""
    taken, chosen = Counter[str](), []
    for use in node.used:
        taken.update(held(use))
    free = sum(free_gpu(node).values())
    for bundle in sorted(bundles, key=lambda bundle: -bundle.resources.get(GPU, 0)):
        room = {name: (free if name == GPU else capacity(node, name) or 0) - taken[name] for name in bundle.resources}
        if _selects(bundle.selector, node) and all(units <= room[name] for name, units in bundle.resources.items()):
            taken.update(bundle.resources)
            chosen.append(bundle)
            if strategy == "STRICT_SPREAD":
                break
    if strategy == "STRICT_PACK" and len(chosen) < len(bundles):
        return []
    return sorted(chosen, key=lambda bundle: bundle.index)


def _stuck(bundles: Sequence[GroupBundle], strategy: str, cluster: Cluster, planned: Plan) -> Plan | None:
    """Return why Ray does not place a group that fits, if some node would take it by sums and then refuse it."""
    traps = []
    for node in cluster.nodes:
        if any(0 < free < WHOLE for free in free_gpu(node).values()) or any(
            bundle.resources.get(GPU, 0) % WHOLE for bundle in bundles[:256]
        ):
            sent = _by_sums(bundles, node, strategy)
            if None in replay(list(free_gpu(node).values()), (bundle.resources.get(GPU, 0) for bundle in sent)):
                traps.append((node, sent))
                if len(traps) == _TRAPS_TRIED:
                    break
    causes: dict[str, Cause] = {}
    for node, sent in traps:
        cause = _why_refused(node, sent, planned)
        causes.setdefault(cause.code, cause)
    return Plan(verdict="stuck", causes=tuple(causes.values())) if causes else None


def _why_refused(node: Node, sent: Sequence[GroupBundle], planned: Plan) -> Cause:
    shares = words.some([words.amount(bundle.resources[GPU]) for bundle in sent if bundle.resources.get(GPU)], most=8)
    free = words.some([words.amount(units) for units in free_gpu(node).values() if units], most=8, joint=" + ")
    holders = tuple(use.by for use in node.used if use.gpu)
    if plan(_as_gang(sent, "PACK", [node]), Cluster(nodes=[node])).verdict == "fits":
        text = (
            f"The bundles ({shares} GPU) fit on {node.name}, which has {free} free, but not in this order: "
            "Ray takes them in list order, each on the fullest GPU that has room."
        )
        return Cause(code="bundle_order", text=text, nodes=(node.name,), holders=holders)
    elsewhere = hostlists.abridge(dict.fromkeys(rank.node for rank in planned.ranks))
    text = (
        f"Ray picks nodes by the sum of their free GPU. {node.name} has {free} free, which adds up to enough for "
        f"{shares} but does not hold it. The group would fit on {elsewhere}."
    )
    text += f" Held by {words.some(holders)}." if holders else ""
    return Cause(code="ray_fragmentation", text=text, nodes=(node.name,), holders=holders)
