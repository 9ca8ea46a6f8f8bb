"""Why Ray does not place a group that fits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from gpumuster.model import hostlists, words
from gpumuster.model.amounts import GPU
from gpumuster.model.cluster import Cluster, Node, capacity, free_gpu, held
from gpumuster.model.plan import Cause, Plan
from gpumuster.planning.planner import plan
from gpumuster.runtime.allocator import replay
from gpumuster.runtime.group_demand import GroupDemand, selects
from gpumuster.runtime.private import GroupBundle

_TRAPS_TRIED = 8


def why_stuck(demand: GroupDemand, cluster: Cluster, planned: Plan) -> Plan | None:
    """Return the verdict `stuck` if some node would take bundles by their sum and then refuse them."""
    causes: dict[str, Cause] = {}
    for node, sent in islice(_traps(demand, cluster), _TRAPS_TRIED):
        cause = _why_refused(node, sent, planned)
        causes.setdefault(cause.code, cause)
    return Plan(verdict="stuck", causes=tuple(causes.values())) if causes else None


def _traps(demand: GroupDemand, cluster: Cluster) -> Iterator[tuple[Node, list[GroupBundle]]]:
    for node in cluster.nodes:
        sent = _by_sums(demand, node)
        if None in replay(list(free_gpu(node).values()), (bundle.resources.get(GPU, 0) for bundle in sent)):
            yield node, sent


def _by_sums(demand: GroupDemand, node: Node) -> list[GroupBundle]:
    """Return the bundles that Ray, which only adds amounts up, would send to this node, in list order."""
    taken = Counter[str]()
    for use in node.used:
        taken.update(held(use))
    totals = {GPU: sum(free_gpu(node).values())}
    chosen: list[GroupBundle] = []
    for alike in sorted(demand.kinds, key=lambda alike: -alike[0].resources.get(GPU, 0)):
        asked = {name: units for name, units in alike[0].resources.items() if units}
        room = [(totals.get(name, capacity(node, name) or 0) - taken[name]) // units for name, units in asked.items()]
        fitting = alike[: min(room, default=0)] if selects(alike[0].selector, node) else []
        taken.update({name: units * len(fitting) for name, units in asked.items()})
        chosen += fitting
    if demand.strategy == "STRICT_PACK" and len(chosen) < demand.count:
        return []
    return sorted(chosen[:1] if demand.strategy == "STRICT_SPREAD" else chosen, key=lambda bundle: bundle.index)


def _why_refused(node: Node, sent: Sequence[GroupBundle], planned: Plan) -> Cause:
    shares = words.some([words.amount(bundle.resources[GPU]) for bundle in sent if bundle.resources.get(GPU)], most=8)
    free = words.some([words.amount(units) for units in free_gpu(node).values() if units], most=8, joint=" + ")
    holders = tuple(use.by for use in node.used if use.gpu)
    if plan(GroupDemand(sent, "PACK").as_gang([node]), Cluster(nodes=[node])).verdict == "fits":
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
