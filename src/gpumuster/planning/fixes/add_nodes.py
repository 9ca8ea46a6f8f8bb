"""The fewest idle copies of one node, or of one `scalable` entry, that would let the gang in."""

from collections import Counter
from collections.abc import Hashable, Iterator

import attrs

from gpumuster.model import words
from gpumuster.model.cluster import Cluster, Node, Scalable, altered
from gpumuster.model.plan import Fix
from gpumuster.planning.fixes.trial import Trial, first
from gpumuster.planning.hosts import Host, hosts_of, nodes_to_come

_KINDS_TRIED = 24
# What Ray and `muster start` give to one node alone, and so to no copy of it.
_OWN_LABELS = ("ray.io/node-id", "muster/name")
_OWN_RESOURCES = "node:"


def add_nodes(trial: Trial) -> Fix | None:
    # Every new node that helps takes at least one rank.
    most, best = sum(ask.ranks for ask in trial.job.asks), None
    for model in [*trial.cluster.scalable, *_kinds_of_node(trial)]:
        if most and (count := _fewest(trial, model, most)):
            most, best = count - 1, Fix(kind="add_nodes", like=model.name, count=count, text=_text(model, count))
    return best


def _fewest(trial: Trial, model: Node, most: int) -> int | None:
    copies = hosts_of(_copies(trial, model, most), trial.job)
    grown = [*trial.hosts, *(Host(copy.node, copy.stock, len(trial.hosts) + copy.position) for copy in copies)]

    def is_enough(count: int) -> bool:
        return trial.fits_on(grown[: len(trial.hosts) + count])

    return first(is_enough, 1, most) if is_enough(most) else None


def _copies(trial: Trial, model: Node, count: int) -> list[Node]:
    fresh = altered(
        model,
        name="",
        used=(),
        unhealthy=(),
        labels={key: value for key, value in model.labels.items() if key not in _OWN_LABELS},
        resources={name: amount for name, amount in model.resources.items() if not name.startswith(_OWN_RESOURCES)},
    )
    if isinstance(fresh, Scalable):
        return nodes_to_come(attrs.evolve(Cluster(nodes=()), scalable=[altered(fresh, count=count)]), trial.job)
    return [altered(fresh, name=f"\0{number}") for number in range(count)]


def _kinds_of_node(trial: Trial) -> Iterator[Node]:
    """Yield a node of each kind that the gang can tell apart, those in the roomiest units first."""
    job = trial.job
    levels = list(dict.fromkeys(level for batch in job.batches for level in batch.outer_levels))
    keys = {key for ask in job.asks for key in ask.labels}.difference(_OWN_LABELS)
    free = Counter[Hashable]()
    for host in trial.hosts:
        free.update({(level, host.unit(level)): sum(host.stock.free.values()) for level in levels})
    by_hardware: dict[Hashable, dict[Hashable, Host]] = {}
    for host in hosts_of(trial.cluster.nodes, job, idle=True):
        units = by_hardware.setdefault((host.stock, frozenset((key, host.node.labels.get(key)) for key in keys)), {})
        units.setdefault(tuple(map(host.unit, levels)), host)
    for units in by_hardware.values():
        roomiest = sorted(units.values(), key=lambda host: [-free[level, host.unit(level)] for level in levels])
        yield from (host.node for host in roomiest[: max(1, _KINDS_TRIED // len(by_hardware))])


def _text(model: Node, count: int) -> str:
    nodes = words.counted(count, "node")
    if not isinstance(model, Scalable):
        return f"Add {nodes} like {model.name}."
    text = f"Add {nodes} of the type {model.name}"
    if count > model.count:
        text += f", which takes raising the autoscaler's limit by {count - model.count:,}"
    return f"{text}{' (unverified)' * model.unverified}."
