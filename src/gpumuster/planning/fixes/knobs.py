"""What can be given up in a job: for each field, the values from the nearest to the loosest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import lcm
from typing import Any

import attrs

from gpumuster.model import words
from gpumuster.model.amounts import WHOLE, from_units, to_units
from gpumuster.model.cluster import Cluster
from gpumuster.model.gang import Gang, Role
from gpumuster.model.plan import Code

Fields = Mapping[str, Any]  # None removes a field, or a key of one


@dataclass(frozen=True, eq=False)
class Knob:
    """Step 0 is the job as written. Where steps are `ordered`, each is looser than the one before."""

    role: str | None
    field: str
    code: Code
    steps: int
    at: Callable[[int], Fields]
    ordered: bool = True
    key: str = ""


def knobs_of(gang: Gang, cluster: Cluster) -> list[Knob]:
    """Return the knobs, those that change the job the most first."""
    roles = gang.roles.items()
    knobs = [knob for name, role in roles for knob in _gpu_size(name, role, cluster)]
    knobs += [knob for name, role in roles for knob in _ranks(name, role)]
    knobs += [knob for name, role in roles for knob in (*_choice(name, role, cluster), *_amounts(name, role, cluster))]
    knobs += [knob for name, role in roles for knob in _shape(name, role)]
    knobs += [_listed(None, "together", "topology", [None], level) for level in gang.together]
    knobs += [_listed(None, "exclusive", "gpu_fragmented", [None])] * gang.exclusive
    return knobs + [_listed(None, "exclude_nodes", "excluded", [None])] * bool(gang.exclude_nodes)


def _listed(role: str | None, field: str, code: Code, values: Sequence[Any], key: str = "") -> Knob:
    def at(step: int) -> Fields:
        return {field: {key: values[step - 1]} if key else values[step - 1]}

    return Knob(role, field, code, len(values), at, ordered=False, key=key)


def _gpu_size(name: str, role: Role, cluster: Cluster) -> Iterator[Knob]:
    size, units = role.gpu_memory, to_units(role.gpu or 0)
    if size and any(node.gpu_memory for node in cluster.nodes):
        yield Knob(name, "gpu_memory", "gpu_memory", size - 1, lambda step: {"gpu_memory": size - step})
    elif size:
        yield Knob(
            name, "gpu_memory", "gpu_memory", WHOLE, lambda step: {"gpu_memory": None, "gpu": _less(1, step - 1)}
        )
    elif units > 1:
        gpus = role.gpu or 0
        steps = units // WHOLE - 1 + WHOLE - 1 if units >= WHOLE else units - 1
        yield Knob(name, "gpu", "gpu_fragmented", steps, lambda step: {"gpu": _less(gpus, step)})


def _less(gpus: float, steps: int) -> float:
    """Count down in whole GPUs to one, and from there in Ray's units."""
    whole_steps = min(steps, max(0, int(gpus) - 1))
    return from_units(to_units(gpus - whole_steps) - (steps - whole_steps))


def _ranks(name: str, role: Role) -> Iterator[Knob]:
    runs = [size for size in (*role.together.values(), *role.prefer.values()) if size != "all"]
    run = lcm((role.segment or 1) * (role.ranks_per_node or 1), role.consecutive or 1, *runs)
    if role.ranks > run:
        yield Knob(name, "ranks", "gpu_count", role.ranks // run - 1, lambda step: {"ranks": role.ranks - step * run})


def _choice(name: str, role: Role, cluster: Cluster) -> Iterator[Knob]:
    if role.gpu_model:
        yield _listed(name, "gpu_model", "gpu_model", [None])
    if role.min_gpu_memory:
        sizes = {node.gpu_memory for node in cluster.nodes if node.gpu_memory}
        smaller = sorted((size for size in sizes if size < role.min_gpu_memory), reverse=True)
        yield _listed(name, "min_gpu_memory", "gpu_memory", [*smaller, None])
    if role.nodes is not None:
        yield _listed(name, "nodes", "excluded", [None])
    for key, choices in role.labels.items():
        yield _label(name, key, choices, cluster)


def _label(name: str, key: str, choices: Sequence[str], cluster: Cluster) -> Knob:
    """A slip of the keyboard is mended before the label is given up."""
    values = {node.labels[key] for node in cluster.nodes if key in node.labels}
    changes: list[Fields] = []
    if not values and (meant := words.closest(key, {key for node in cluster.nodes for key in node.labels})):
        changes.append({key: None, meant: list(choices)})
    elif values.isdisjoint(choices) and (meant := words.closest(choices[0], values)):
        changes.append({key: meant})
    changes.append({key: None})
    return Knob(name, "labels", "label", len(changes), lambda step: {"labels": changes[step - 1]}, False, key)


def _amounts(name: str, role: Role, cluster: Cluster) -> Iterator[Knob]:
    if role.cpu:
        cpu = to_units(role.cpu)
        yield Knob(name, "cpu", "cpu", cpu, lambda step: {"cpu": from_units(cpu - step)})
    if role.memory:
        yield Knob(name, "memory", "memory", role.memory, lambda step: {"memory": role.memory - step or None})
    known = {resource for node in cluster.nodes for resource in node.resources} if role.resources else set()
    for resource, amount in role.resources.items():
        if amount:
            yield _resource(name, resource, amount, known)


def _resource(name: str, resource: str, amount: float, known: set[str]) -> Knob:
    if resource in known:
        units = to_units(amount)

        def less(step: int) -> Fields:
            return {"resources": {resource: from_units(units - step) or None}}

        return Knob(name, "resources", "resource", units, less, key=resource)
    meant = words.closest(resource, known, cutoff=0.5)
    changes: list[Fields] = [*([{resource: None, meant: amount}] if meant else []), {resource: None}]
    return Knob(
        name, "resources", "resource", len(changes), lambda step: {"resources": changes[step - 1]}, False, resource
    )


def _shape(name: str, role: Role) -> Iterator[Knob]:
    def smaller(size: int, whole: int) -> list[int | None]:
        return [*(part for part in range(size - 1, 1, -1) if whole % part == 0), None]

    if role.segment and role.ranks_per_node:
        yield _listed(name, "segment", "topology", smaller(role.segment, role.ranks // role.ranks_per_node))
    for level, size in role.together.items():
        yield _listed(name, "together", "topology", smaller(role.ranks if size == "all" else size, role.ranks), level)
    for level, most in role.spread.items():
        yield _spread(name, level, most, role.ranks)
    if role.ranks_per_node:
        yield _listed(name, "ranks_per_node", "topology", smaller(role.ranks_per_node, role.ranks))
    if role.consecutive:
        yield _listed(name, "consecutive", "topology", smaller(role.consecutive, role.ranks))
    if role.colocate:
        yield _listed(name, "colocate", "topology", [None])
    if not role.stack and role.gpu != 0:
        yield _listed(name, "stack", "distinct_gpus", [True])


def _spread(name: str, level: str, most: int, ranks: int) -> Knob:
    def at(step: int) -> Fields:
        return {"spread": {level: most + step if most + step < ranks else None}}

    return Knob(name, "spread", "topology", max(1, ranks - most), at, key=level)


Changes = dict[str | None, dict[str, Any]]  # new values of whole fields, by role; the gang's own are under None


def changes_of(gang: Gang, steps: Mapping[Knob, int]) -> Changes:
    changes: Changes = {}
    for knob, step in steps.items():
        own, written = changes.setdefault(knob.role, {}), gang.roles[knob.role] if knob.role else gang
        for field, value in knob.at(step).items() if step else ():
            if knob.key:
                merged = {**(own.get(field, getattr(written, field)) or {}), **value}
                value = {key: kept for key, kept in merged.items() if kept is not None} or None
            own[field] = value
    return {role: own for role, own in changes.items() if own}


def changed(gang: Gang, changes: Changes) -> Gang:
    """Raises InputError if the result is no valid job."""

    def evolved(written: Any, fields: Mapping[str, Any]) -> Any:
        kept = {**attrs.asdict(written, recurse=False), **fields}
        return type(written)(**{field: value for field, value in kept.items() if value is not None})

    roles = {name: evolved(role, changes[name]) if name in changes else role for name, role in gang.roles.items()}
    result: Gang = evolved(gang, {**changes.get(None, {}), "roles": roles})
    return result
