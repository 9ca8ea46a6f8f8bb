"""From a plan to bundles, and to the steps that make Ray's allocator put them on the planned GPUs."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpumuster.model.amounts import GPU, MEMORY, WHOLE, resource_units, to_units
from gpumuster.model.gang import Gang
from gpumuster.model.plan import Plan, PlannedRank
from gpumuster.runtime.allocator import Slots, for_ray, replay
from gpumuster.runtime.view import View

# Two of these never fit on one GPU.
UNSTACKABLE = WHOLE // 2 + 1


@dataclass(frozen=True, eq=False)
class Bundle:
    node_id: str
    slots: Slots
    share: int  # units of each slot
    others: Mapping[str, int] = field(default_factory=dict)
    ranks: tuple[PlannedRank, ...] = ()

    @property
    def gpu(self) -> int:
        return self.share * len(self.slots)

    def resources(self) -> dict[str, float]:
        asked = {name: for_ray(units) for name, units in {GPU: self.gpu, **self.others}.items() if units}
        # Ray refuses an empty bundle.
        return asked or {MEMORY: 1}


def bundles_for(gang: Gang, plan: Plan, view: View, *, padded: bool = False) -> list[Bundle]:
    """Return a bundle for each shared GPU, and otherwise for each rank, in rank order."""
    tenants: dict[object, list[PlannedRank]] = {}
    for rank in plan.ranks:
        tenants.setdefault((rank.node, rank.gpus) if rank.gpus else rank, []).append(rank)
    needs = {name: resource_units(role.cpu, role.memory, role.resources) for name, role in gang.roles.items()}
    bundles = []
    for ranks in tenants.values():
        others = Counter[str]()
        for rank in ranks:
            others.update(needs[rank.role])
        share = WHOLE if gang.exclusive else max(sum(to_units(rank.share) for rank in ranks), padded * UNSTACKABLE)
        node = view.by_name[ranks[0].node]
        slots = tuple(sorted(map(node.node.devices.index, ranks[0].gpus)))
        bundles.append(Bundle(node.id, slots, share, others, tuple(ranks)))
    return bundles


@dataclass(frozen=True)
class Schedule:
    """Reserve `steering` in order. Then for each wave, drop its holders and reserve it. Then drop the rest.

    A holder takes what a bundle of its wave is to get, and a filler takes the rest of the GPU, so that the
    bundle has nowhere else to go. There is one wave unless bundles of several GPUs interleave on a node,
    which no order within one group can bring about.
    """

    steering: list[tuple[int | None, list[Bundle]]]  # the wave that these hold, or None for fillers
    waves: list[list[Bundle]]
    steered: frozenset[str]


def schedule(bundles: Sequence[Bundle], free: Mapping[str, Sequence[int]]) -> Schedule:
    """Return the steps for these bundles, given each node's free units by slot."""
    on_node: dict[str, list[Bundle]] = {}
    for bundle in bundles:
        on_node.setdefault(bundle.node_id, []).append(bundle)
    orders: dict[str, deque[Bundle]] = {}
    walks: dict[str, deque[tuple[int | None, Bundle]]] = {}
    wave_of: dict[Bundle, int] = {}
    for node_id, own in on_node.items():
        order = _order_that_works(own, free[node_id])
        if order is None:
            order = sorted(own, key=lambda bundle: bundle.slots)
            wave_of.update(_waves(order))
            walks[node_id] = deque(_walk(node_id, order, free[node_id], wave_of))
        orders[node_id] = deque(order)
    waves: list[list[Bundle]] = [[] for _ in range(1 + max(wave_of.values(), default=0))]
    # Each node's bundles trade places only among themselves, so the list stays near rank order.
    for bundle in [orders[bundle.node_id].popleft() for bundle in bundles]:
        waves[wave_of.get(bundle, 0)].append(bundle)
    return Schedule(_in_step(list(walks.values()), len(waves)), waves, frozenset(walks))


def _lands_as_planned(bundles: Sequence[Bundle], free: Sequence[int]) -> bool:
    return replay(free, (bundle.gpu for bundle in bundles)) == [bundle.slots for bundle in bundles]


def _order_that_works(bundles: list[Bundle], free: Sequence[int]) -> list[Bundle] | None:
    fullest_first = sorted(bundles, key=lambda bundle: [(free[slot], slot) for slot in bundle.slots])
    return next((order for order in (bundles, fullest_first) if _lands_as_planned(order, free)), None)


def _waves(by_slot: Sequence[Bundle]) -> dict[Bundle, int]:
    ends: list[int] = []
    wave_of = {}
    for bundle in by_slot:
        if bundle.slots and bundle.share == WHOLE:
            wave = wave_of[bundle] = next((wave for wave, end in enumerate(ends) if end < bundle.slots[0]), len(ends))
            ends[wave : wave + 1] = [bundle.slots[-1]]
    return wave_of


def _walk(
    node_id: str, bundles: Sequence[Bundle], free: Sequence[int], wave_of: Mapping[Bundle, int]
) -> list[tuple[int | None, Bundle]]:
    """Return holders and fillers that take the node's GPUs in the allocator's own order, up to the last planned."""
    planned = {slot: bundle for bundle in bundles for slot in bundle.slots}
    last = max((free[slot], slot) for slot in planned)
    steps: list[tuple[int | None, Bundle]] = []
    for room, slot in sorted(entry for entry in zip(free, range(len(free)), strict=True) if entry <= last):
        share = planned[slot].share if slot in planned else 0
        if share:
            steps.append((wave_of.get(planned[slot], 0), Bundle(node_id, (slot,), share)))
        if room > share:
            steps.append((None, Bundle(node_id, (slot,), room - share)))
    # Fillers alone often do, as for small shares on idle GPUs, and take one round instead of two a GPU.
    fillers = [step for step in steps if step[0] is None]
    return fillers if _lands_as_planned([*(bundle for _, bundle in fillers), *bundles], free) else steps


def _in_step(walks: list[deque[tuple[int | None, Bundle]]], waves: int) -> list[tuple[int | None, list[Bundle]]]:
    """Merge the nodes' walks, so that the number of groups does not grow with the number of nodes."""
    rounds: list[tuple[int | None, list[Bundle]]] = []
    while any(walks):
        for kind in (*range(waves), None):
            taken = []
            for walk in walks:
                while walk and walk[0][0] == kind:
                    taken.append(walk.popleft()[1])
            if taken:
                rounds.append((kind, taken))
    return rounds


def as_given(given: Mapping[Bundle, Slots]) -> dict[Bundle, Bundle]:
    """Return what each bundle really is. Like bundles of a node trade their ranks, so that GPUs still rise."""
    alike: dict[object, list[Bundle]] = {}
    for bundle in given:
        alike.setdefault((bundle.node_id, bundle.gpu, frozenset(bundle.others.items())), []).append(bundle)
    real = {}
    for bundles in alike.values():
        planned = sorted(bundles, key=lambda bundle: bundle.slots)
        for bundle, tenants in zip(sorted(bundles, key=given.__getitem__), planned, strict=True):
            real[bundle] = replace(tenants, slots=given[bundle])
    return real
