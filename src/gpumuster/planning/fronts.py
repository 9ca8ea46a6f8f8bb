"""Several batches at once: which counts of them each kind of unit can hold together.

A node's front comes from its GPUs and resources, and may promise too much. A unit's is the sum of its members',
cut down by the rules of its level. So counts beyond the root's are proven not to fit, and counts within it fit if
the nodes can be seated as promised.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, combinations, islice, permutations, product
from operator import add, le, mul, sub
from typing import cast

from gpumuster.model.levels import NODE
from gpumuster.planning.fit import Fit, Fitter
from gpumuster.planning.fleet import Pile, Unit
from gpumuster.planning.hosts import Host, Seat, Stock
from gpumuster.planning.job import Batch
from gpumuster.planning.milp import TooLarge
from gpumuster.planning.order import Loads
from gpumuster.planning.span import Supply, weight, worth_of_gpus
from gpumuster.planning.tree import fits_by_stock

Counts = tuple[int, ...]  # slots of each batch

_MOST_POINTS_ON_A_NODE = 1_000
_ORDERS_TRIED = 6


@dataclass(frozen=True, eq=False)
class Front:
    """For counts of all batches but the last, the most of the last. Like fronts share one object."""

    most: Mapping[Counts, int]

    @cached_property
    def points(self) -> list[Counts]:
        return [(*others, last) for others, last in self.most.items()]

    @cached_property
    def reach(self) -> Counts:
        return tuple(map(max, zip(*self.points, strict=True)))

    def holds(self, counts: Counts) -> bool:
        return self.most.get(counts[:-1], -1) >= counts[-1]


# Which counts the members of a unit take, by their front.
Shares = dict[Front, Counter[Counts]]


@dataclass
class Sums:
    """Arithmetic on fronts. It is remembered, since a job with other numbers of ranks has much the same fronts."""

    steps: int
    _known: dict[Hashable, Front] = field(default_factory=dict)

    def front(self, most: Mapping[Counts, int]) -> Front:
        return self._known.setdefault(frozenset(most.items()), Front(most))

    def add(self, one: Front, other: Front, wanted: Counts) -> Front:
        """Return what both hold, up to the wanted counts."""
        limits = tuple(map(min, wanted, map(add, one.reach, other.reach)))
        if (one, other, limits) not in self._known:
            self.spend(len(one.most) * len(other.most))
            most: dict[Counts, int] = {}
            for (first, last), (second, more) in product(one.most.items(), other.most.items()):
                both = tuple(map(add, first, second))
                most[both] = max(last + more, most.get(both, 0))
            kept = {both: min(last, limits[-1]) for both, last in most.items() if all(map(le, both, limits))}
            self._known[one, other, limits] = self.front(kept)
        return self._known[one, other, limits]

    def cut(self, front: Front, steps: Counts, limits: Counts) -> Front:
        """Return the front with only multiples of the steps, up to the limits."""
        limits = tuple(map(min, limits, front.reach))
        if (front, steps, limits) not in self._known:
            self._known[front, steps, limits] = self.front(
                {
                    others: min(last, limits[-1]) // steps[-1] * steps[-1]
                    for others, last in front.most.items()
                    if all(n <= limit and n % step == 0 for n, limit, step in zip(others, limits, steps, strict=False))
                }
            )
        return self._known[front, steps, limits]

    def spend(self, steps: int) -> None:
        if steps > self.steps:
            raise TooLarge
        self.steps -= steps


class Fronts:
    """Batches whose runs nest, on levels that nest. With `apart`, a node holds at most one batch of a group."""

    def __init__(
        self, supply: Supply, levels: Sequence[str], fitter: Fitter, sums: Sums, *, apart: bool = False
    ) -> None:
        def choices(batch: Batch) -> int:
            return max((fit.ceiling // fit.step for fit in supply.fits[batch].values()), default=0)

        self._batches = sorted(supply.fits, key=choices)
        self._levels = levels
        self._fitter = fitter
        self._sums = sums
        pairs = combinations(enumerate(self._batches), 2) if apart else ()
        self._rivals = [(at, other_at) for (at, one), (other_at, other) in pairs if one.group is other.group]
        self._fronts: dict[Stock | Pile, Front] = {}
        self._cut_up: dict[Pile, list[tuple[Pile, int]]] = {}
        self._totals: dict[Hashable, list[Front]] = {}
        self._seats: dict[tuple[Stock, Counts], dict[Batch, list[Seat]] | None] = {}
        self.wanted = tuple(batch.count for batch in self._batches)
        self._none = (0,) * len(self._batches)
        self._nothing = sums.front({self._none[:-1]: 0})

    def members(self, pile: Pile, depth: int = 0) -> Counter[Front]:
        fronts = Counter[Front]()
        for part, times in pile.parts.items():
            for piece, count in self._pieces(part, depth + 1):
                fronts[self._of(piece, depth + 1)] += times * count
        return fronts

    def _pieces(self, stock: Stock | Pile, depth: int) -> Sequence[tuple[Stock | Pile, int]]:
        """Return a unit with very many like nodes as several small ones that hold just as much, and how many of each.

        Among that many nodes, a whole block must take the same counts, and those add up to whole runs by themselves.
        """
        level, job = self._levels[-1] if self._levels else "", self._batches[0].job
        is_capped = level in job.together or any(level in batch.spread for batch in self._batches)
        if isinstance(stock, Stock) or depth < len(self._levels) or is_capped:
            return [(stock, 1)]
        if stock not in self._cut_up:
            size = math.lcm(*(self._step(batch, depth) // self._step(batch, depth + 1) for batch in self._batches))
            blocks = {
                part: max(0, times - (size - 1) * (len(self._of(part, depth + 1).most) - 1)) // size
                for part, times in stock.parts.items()
            }
            rest = Pile({part: times - size * blocks[part] for part, times in stock.parts.items()})
            self._cut_up[stock] = [*((Pile({part: size}), count) for part, count in blocks.items() if count), (rest, 1)]
        return self._cut_up[stock]

    def _of(self, stock: Stock | Pile, depth: int) -> Front:
        if stock not in self._fronts:
            if isinstance(stock, Stock):
                level, front = NODE, self._of_node(stock)
            else:
                level, front = self._levels[depth - 1], self._running_totals(self._in_line(stock, depth))[-1]
                steps = tuple(self._step(batch, depth) for batch in self._batches)
                front = self._sums.cut(front, steps, tuple(b.spread.get(level, b.count) for b in self._batches))
            if level in self._batches[0].job.together:
                whole = {self.wanted[:-1]: self.wanted[-1]} if front.holds(self.wanted) else {}
                front = self._sums.front({**self._nothing.most, **whole})
            self._fronts[stock] = front
        return self._fronts[stock]

    def _step(self, batch: Batch, depth: int) -> int:
        runs = [run for level, run in batch.runs.items() if level not in self._levels[: depth - 1]]
        return math.lcm(batch.node_step, batch.consecutive, *runs)

    def _fit(self, batch: Batch, stock: Stock) -> Fit | None:
        return fits_by_stock(batch, [stock], self._fitter).get(stock)

    def _of_node(self, stock: Stock) -> Front:
        fits = [self._fit(batch, stock) for batch in self._batches]
        choices = [range(0, fit.ceiling + 1, fit.step) if fit else range(1) for fit in fits]
        if math.prod(map(len, choices[:-1])) > _MOST_POINTS_ON_A_NODE:
            raise TooLarge
        limits, most = list(_limits(fits, stock)), {}
        for others in product(*choices[:-1]):
            left = [(has - sum(map(mul, others, takes)), takes[-1]) for takes, has in limits]
            counts = (*others, min([choices[-1][-1], *(has // takes for has, takes in left if takes)]))
            clashes = [other for one, other in self._rivals if counts[one] and counts[other]]
            if all(has >= 0 for has, _ in left) and all(at == len(others) for at in clashes):
                most[others] = 0 if clashes else counts[-1] - counts[-1] % choices[-1].step
        return self._sums.front(most)

    def _in_line(self, pile: Pile, depth: int) -> tuple[tuple[Front, int], ...]:
        # The commonest first: most units then share most of their running totals.
        return tuple(self.members(pile, depth).most_common())

    def _running_totals(self, members: Sequence[tuple[Front, int]]) -> list[Front]:
        if members not in self._totals:
            each = (front for front, times in members for _ in range(times))
            self._totals[members] = list(
                accumulate(each, lambda total, front: self._sums.add(total, front, self.wanted), initial=self._nothing)
            )
        return self._totals[members]

    def _split(self, pile: Pile, depth: int, counts: Counts) -> Shares:
        """Return what each member takes of counts that the unit holds."""
        members = self._in_line(pile, depth)
        each = [front for front, times in members for _ in range(times)]
        shares: Shares = {}
        for front, rest in zip(reversed(each), reversed(self._running_totals(members)[:-1]), strict=True):
            offers = ((*point[:-1], min(point[-1], counts[-1])) for point in reversed(front.points))
            taken = next(offer for offer in offers if rest.holds(tuple(map(sub, counts, offer))))
            shares.setdefault(front, Counter())[taken] += 1
            counts = tuple(map(sub, counts, taken))
        return shares

    def can_be_seated(self, pile: Pile, shares: Shares, depth: int = 0) -> bool:
        """Return whether the nodes hold what their fronts promised."""
        # GPUs differ only in how much is free, and each slot takes whole ones: the limits are all there is to it.
        if not any(batch.stack or batch.inner_runs or batch.consecutive > 1 for batch in self._batches):
            return True
        return all(
            self._seat(part, counts) is not None
            if isinstance(part, Stock)
            else self.can_be_seated(part, self._split(part, depth + 1, counts), depth + 1)
            for whole in pile.parts
            for part, _ in self._pieces(whole, depth + 1)
            for counts in shares.get(self._fronts[part], ())
        )

    def loads(self, root: Unit, shares: Shares) -> Loads:
        """Return a place for every slot, given shares that can be seated."""
        loads: Loads = {batch: {} for batch in self._batches}

        def spread(unit: Unit, shares: Shares, wanted: Counts, depth: int) -> None:
            left = {front: own.elements() for front, own in shares.items()}
            for member in chain.from_iterable(map(self._in_pieces, unit.members)):
                offer = next(left.get(self._fronts[member.stock], iter(())), self._none)
                counts = tuple(map(min, offer, wanted))
                wanted = tuple(map(sub, wanted, counts))
                if any(counts) and isinstance(member, Unit):
                    spread(member, self._split(member.stock, depth + 1, offer), counts, depth + 1)
                elif any(counts) and not isinstance(member, Unit):
                    seats = self._seat(member.stock, offer) or {}
                    for batch, count in zip(self._batches, counts, strict=True):
                        if count:
                            loads[batch][member] = seats[batch][:count]

        spread(root, shares, self.wanted, 0)
        return loads

    def _in_pieces(self, whole: Unit | Host) -> Iterator[Unit | Host]:
        if isinstance(whole, Host) or whole.stock not in self._cut_up:
            yield whole
            return
        every = cast(Sequence[Host], whole.members)
        hosts = {part: iter([host for host in every if host.stock is part]) for part in whole.stock.parts}
        for piece, count in self._cut_up[whole.stock]:
            for _ in range(count):
                members = [host for part, times in piece.parts.items() for host in islice(hosts[part], times)]
                yield Unit(whole.name, piece, members)

    def _seat(self, stock: Stock, counts: Counts) -> dict[Batch, list[Seat]] | None:
        if (stock, counts) not in self._seats:
            wanted = [(batch, count) for batch, count in zip(self._batches, counts, strict=True) if count]
            # Whoever has the fewest GPUs to choose from goes first.
            wanted.sort(key=lambda entry: len(fit.room) if (fit := self._fit(entry[0], stock)) else 0)
            tries = (self._seat_in_order(stock, order) for order in islice(permutations(wanted), _ORDERS_TRIED))
            self._seats[stock, counts] = next((seats for seats in tries if seats is not None), None)
        return self._seats[stock, counts]

    def _seat_in_order(self, stock: Stock, wanted: Sequence[tuple[Batch, int]]) -> dict[Batch, list[Seat]] | None:
        seats = {}
        for batch, count in wanted:
            fit = self._fit(batch, stock)
            if fit is None or fit.capacity < count:
                return None
            seats[batch] = fit.choose(count)
            stock = self._fitter.after(fit, seats[batch])
        return seats


def _limits(fits: Sequence[Fit | None], stock: Stock) -> Iterator[tuple[Counts, int]]:
    """Yield what a slot of each batch takes of something on the node, and how much of it there is."""
    for resource, spare in stock.spare.items():
        yield tuple(fit.batch.needs.get(resource, 0) if fit else 0 for fit in fits), spare
    for gpus in {frozenset(fit.room) for fit in fits if fit}:
        confined = [fit if fit and gpus.issuperset(fit.room) else None for fit in fits]
        takes = tuple(fit.batch.width * weight(fit) if fit else 0 for fit in confined)
        yield takes, worth_of_gpus(filter(None, confined)).total()
