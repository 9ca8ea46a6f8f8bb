"""Quick placements of several batches: one after another, in as few units as will hold them all."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, islice, permutations

from gpumuster.model.levels import NODE
from gpumuster.planning.fit import Fitter
from gpumuster.planning.hosts import Host, Seating, Stock
from gpumuster.planning.job import Batch, Job
from gpumuster.planning.order import Loads, seat_ranks
from gpumuster.planning.span import Supply, span_of
from gpumuster.planning.tree import Tree

_ORDERS_TRIED = 6
_RANKING_STEPS = 1_000_000
_SINGLE_UNITS_TRIED = 4


class Constructor:
    """Its failures prove nothing."""

    def __init__(self, job: Job, levels: Sequence[str], fitter: Fitter, room: dict[Batch, int]) -> None:
        self._job = job
        self._levels = levels
        self._fitter = fitter
        # Ranks with GPUs go first, and of those the ones with the least room to spare.
        self._groups = sorted(
            job.groups,
            key=lambda group: (not group.asks[0].width, min(room[batch] / batch.count for batch in group.batches)),
        )
        self._recipe: tuple[list[Batch], bool] | None = None

    def any_seating(self, hosts: Sequence[Host]) -> Seating | None:
        for recipe in self._recipes():
            if seating := self._follow(recipe, hosts, ranked=False):
                self._recipe = recipe
                return seating
        return None

    def improve(self, seating: Seating, supply: Supply) -> Seating:
        """Return a placement that spans no more units than the one that `any_seating` gave."""
        assert self._recipe is not None
        hosts = sorted(supply.on_host, key=lambda host: host.position)
        found = [seating]
        for level in (*self._levels, NODE):
            for narrower in _narrowings(hosts, level, supply):
                if inside := self._follow(self._recipe, narrower, ranked=False):
                    hosts = narrower
                    found.append(inside)
                    break
        if ranked := self._follow(self._recipe, hosts, ranked=True):
            found.append(ranked)
        return min(reversed(found), key=lambda each: span_of(each, self._levels))

    def _recipes(self) -> Iterator[tuple[list[Batch], bool]]:
        """Yield batches in an order, and whether those of one group must keep off each other's nodes."""
        count = len(self._groups)
        rotations = (self._groups[first:] + self._groups[:first] for first in range(count))
        for groups in islice(permutations(self._groups) if count <= 3 else rotations, _ORDERS_TRIED):
            batches = [batch for group in groups for batch in group.batches]
            yield batches, False
            if len(batches) > count:
                yield batches, True
                # As if every slot held all of its group's roles.
                yield [Batch(group, 0, group.slots) for group in groups], False

    def _follow(self, recipe: tuple[list[Batch], bool], hosts: Sequence[Host], *, ranked: bool) -> Seating | None:
        batches, apart = recipe
        stocks: dict[Host, Stock] = {}
        loads: Loads = {}
        for batch in batches:
            taken = {host for other, load in loads.items() if apart and other.group is batch.group for host in load}
            fits = self._fitter.fits(batch, [host for host in hosts if host not in taken], stocks)
            load = Tree(batch, fits, self._levels).load(ranking_steps=_RANKING_STEPS if ranked else 0)
            if load is None:
                return None
            loads[batch] = load
            stocks.update({host: self._fitter.after(fits[host], seats) for host, seats in load.items()})
        return seat_ranks(self._job, loads, self._levels)


def _narrowings(hosts: list[Host], level: str, supply: Supply) -> Iterator[list[Host]]:
    """Yield the hosts of ever more units of the level, starting from the fewest that have enough GPU."""
    room = Counter[Hashable]()
    for host in hosts:
        room[host.span(level)] += supply.on_host[host]
    roomiest = [unit for unit, _ in room.most_common()]
    enough = sorted((unit for unit in room if room[unit] >= supply.need), key=room.__getitem__)
    choices = [{unit} for unit in enough[:_SINGLE_UNITS_TRIED]]
    count = max(1, sum(total < supply.need for total in accumulate(map(room.__getitem__, roomiest), initial=0)))
    growth = max(1, count // 64)
    while count < len(roomiest):
        choices.append(set(roomiest[:count]))
        count, growth = count + growth, growth * 2
    for units in choices if len(room) > 1 else ():
        yield [host for host in hosts if host.span(level) in units]
