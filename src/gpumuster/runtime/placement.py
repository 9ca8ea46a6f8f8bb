"""A gang that holds its GPUs, and its ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from gpumuster.model import words
from gpumuster.model.amounts import to_units
from gpumuster.model.gang import Gang
from gpumuster.model.plan import Plan
from gpumuster.remote import binding
from gpumuster.runtime import probes
from gpumuster.runtime.allocator import for_ray
from gpumuster.runtime.environment import Rendezvous, Standing, standings
from gpumuster.runtime.reserve import Reservation
from gpumuster.runtime.view import View


@dataclass(frozen=True, kw_only=True, eq=False)
class Rank:
    """One placed rank. `gpus` are indices as nvidia-smi shows them, and `ordinals` their places in Ray's list."""

    role: str
    rank: int
    node: str
    node_id: str
    gpus: tuple[int, ...]
    ordinals: tuple[int, ...]
    share: float
    placement_group: PlacementGroup = field(repr=False)
    bundle_index: int
    _near: tuple[binding.Near, ...] = field(repr=False)
    _gang: Gang = field(repr=False)
    _standing: Standing = field(repr=False)
    _rendezvous: Rendezvous = field(repr=False)

    @property
    def env(self) -> dict[str, str]:
        """The variables for an actor made with `options()`, which sees only this rank's GPUs."""
        return variables(self, sees_only_its_own=True)

    @property
    def bind(self) -> Callable[[], set[int]]:
        """Called inside the rank's actor, ties it to its GPU's NUMA node and returns its CPUs, or warns.

        It can be passed on its own to an actor on a worker that has no gpumuster.
        """
        probes.ship_by_value(binding)
        return functools.partial(binding.bind_process, f"{self.role} rank {self.rank}", self._near)

    def options(self, **overrides: Any) -> dict[str, Any]:
        """Return Ray's options for an actor or task on this rank's GPUs. A `runtime_env` is merged in."""
        role, shared = self._gang.roles[self.role], self._gang.runtime_env
        given = overrides.pop("runtime_env", None) or {}
        env_vars = {**(shared.get("env_vars") or {}), **self.env, **(given.get("env_vars") or {})}
        resources = {name: for_ray(to_units(amount)) for name, amount in role.resources.items()}
        return {
            "num_gpus": for_ray(to_units(self.share) * len(self.gpus)),
            "num_cpus": for_ray(to_units(role.cpu)),
            **({"memory": role.memory} if role.memory else {}),
            **({"resources": resources} if resources else {}),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.placement_group, self.bundle_index),
            "runtime_env": {**shared, **given, "env_vars": env_vars},
            **overrides,
        }


def variables(rank: Rank, *, sees_only_its_own: bool) -> dict[str, str]:
    return {
        **rank._standing.variables(sees_only_its_own=sees_only_its_own),
        **rank._rendezvous.variables(rank.role),
        **rank._gang.roles[rank.role].env,
    }


def thread_binder(rank: Rank) -> Callable[[], tuple[set[int], str | None]]:
    probes.ship_by_value(binding)
    return functools.partial(binding.bind_thread, rank._near)


class Placement(Mapping[str, tuple[Rank, ...]]):
    """Each role's ranks, in rank order. It holds them until `release()`, a `with` block's end or the driver's."""

    def __init__(self, gang: Gang, plan: Plan, view: View, reservation: Reservation) -> None:
        self.plan = plan
        self._view = view
        self._reservation = reservation
        homes = {
            (rank.role, rank.rank): (group, index)
            for group, bundles in reservation.groups.values()
            for index, bundle in enumerate(bundles)
            for rank in bundle.ranks
        }
        by_role = {name: [rank for rank in plan.ranks if rank.role == name] for name in gang.roles}
        rendezvous = Rendezvous({name: view.by_name[ranks[0].node] for name, ranks in by_role.items()})

        def placed(standing: Standing) -> Rank:
            planned = standing.planned
            live, (group, index) = view.by_name[planned.node], homes[planned.role, planned.rank]
            return Rank(
                role=planned.role,
                rank=planned.rank,
                node=planned.node,
                node_id=live.id,
                gpus=planned.gpus,
                ordinals=tuple(map(live.node.devices.index, planned.gpus)),
                share=planned.share,
                placement_group=group,
                bundle_index=index,
                _near=tuple(live.near.get(gpu, (None, None)) for gpu in planned.gpus),
                _gang=gang,
                _standing=standing,
                _rendezvous=rendezvous,
            )

        self._ranks = {name: tuple(map(placed, standings(ranks))) for name, ranks in by_role.items()}

    def __getitem__(self, role: str) -> tuple[Rank, ...]:
        if role not in self._ranks:
            raise KeyError(f"there is no role {role!r}; the gang has {words.some(list(self._ranks))}")
        return self._ranks[role]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def __repr__(self) -> str:
        roles = ", ".join(f"{name}: {words.counted(len(ranks), 'rank')}" for name, ranks in self._ranks.items())
        return f"<Placement {self._reservation.name} ({roles})>"

    def release(self) -> None:
        """Give the GPUs back. Ray ends the actors on them. A second call does nothing."""
        self._reservation.release()

    def __enter__(self) -> Placement:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
