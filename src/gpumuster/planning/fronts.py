"""Several batches at once: which counts of them each kind of unit can hold together.

A node's front comes from its GPUs and resources, and may promise too much. A unit's is the sum of its members',
cut down by the rules of its level. So counts beyond the root's are proven not to fit, and counts within it fit if
the nodes can be seated as promised.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, combinations, islice, permutations, product
from operator import mul, sub
from typing import Literal, cast

from gpumuster.planning.fit import Fit, Fitter
from gpumuster.planning.fleet import Unit
from gpumuster.planning.hosts import Host, Pile, Seat, Stock
from gpumuster.planning.job import Batch
from gpumuster.planning.order import Loads
from gpumuster.planning.sums import Counts, Front, Sums
from gpumuster.planning.tree import fits_by_stock

_ORDERS_TRIED = 6

# Where batches of one group may share a node. `once` needs there to be no levels.
Mixing = Literal["anywhere", "nowhere", "once"]
# Which counts the members of a unit take, by their front.
Shares = dict[Front, Counter[Counts]]


class Fronts:
    """Batches whose runs nest, on levels that nest."""

    def __init__(
        self,
        fits: Mapping[Batch, Mapping[Stock, Fit]],
        levels: Sequence[str],
        mixing: Mixing,
        fitter: Fitter,
        sums: Sums,
    ) -> None:
        # A front lists every count of all batches but the last, so that is the one with the most counts.
        self._batches = sorted(
            fits, key=lambda batch: max((fit.ceiling // fit.step for fit in fits[batch].values()), default=0)
        )
        self._levels = levels
        self._mixing = mixing
        self._fitter = fitter
        self._sums = sums
        self.wanted = tuple(batch.count for batch in self._batches)
        self._nothing = sums.front({(0,) * (len(fits) - 1): 0})
        self._steps = [
            tuple(_step(batch, levels[depth:]) for batch in self._batches) for depth in range(len(levels) + 1)
        ]
        self._spreads = [tuple(batch.spread.get(level, batch.count) for batch in self._batches) for level in levels]
        self._is_capped = any(level in batch.spread for batch in fits for level in levels[-1:])
        self._fronts: dict[Stock | Pile, Front] = {}
        self._mixed: dict[Stock | Pile, Front] = {}
        self._cut_up: dict[Pile, list[tuple[Pile, int]]] = {}
        self._totals: dict[Hashable, list[Front]] = {}
        self._splits: dict[Hashable, Shares] = {}
        self._seats: dict[tuple[Stock, Counts], dict[Batch, list[Seat]] | None] = {}

    def choices(self, root: Pile) -> Iterator[Counter[Front]]:
        """Yield the fronts of the root's members: once, or once for each kind of node that may be the mixed one."""
        members = self._members(root, 0)
        if self._mixing != "once":
            yield members
            return
        self._mixed.update({part: self._of_node(cast(Stock, part), mixes=True) for part in root.parts})
        for mixed, unmixed in {self._mixed[part]: self._fronts[part] for part in root.parts}.items():
            yield members - Counter([unmixed]) + Counter([mixed])

    def _members(self, pile: Pile, depth: int) -> Counter[Front]:
        fronts = Counter[Front]()
        for part, times in pile.parts.items():
            for piece, count in self._pieces(part, depth + 1):
                fronts[self._of(piece, depth + 1)] += times * count
        return fronts

    def _pieces(self, stock: Stock | Pile, depth: int) -> Sequence[tuple[Stock | Pile, int]]:
        """Return a unit with very many like nodes as several small ones that hold just as much, and how many of each.

        Among that many nodes, a whole block must take the same counts, and those add up to whole runs by themselves.
        """
        if isinstance(stock, Stock) or depth < len(self._levels) or self._is_capped:
            return [(stock, 1)]
        if stock not in self._cut_up:
            size = math.lcm(*(step // on_node for step, on_node in zip(*self._steps[-2:], strict=True)))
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
                self._fronts[stock] = self._of_node(stock, mixes=self._mixing == "anywhere")
            else:
                total = self._running_totals(self._in_line(stock, depth))[-1]
                self._fronts[stock] = self._sums.cut(total, self._steps[depth - 1], self._spreads[depth - 1])
        return self._fronts[stock]

    def _fit(self, batch: Batch, stock: Stock) -> Fit | None:
        return fits_by_stock(batch, [stock], self._fitter).get(stock)

    def _of_node(self, stock: Stock, *, mixes: bool) -> Front:
        fits = [self._fit(batch, stock) for batch in self._batches]
        choices = [range(0, fit.ceiling + 1, fit.step) if fit else range(1) for fit in fits]
        self._sums.spend(math.prod(map(len, choices[:-1])))
        widths = [batch.width for batch in self._batches]
        wanted, gpus = tuple(counts[-1] * width for counts, width in zip(choices, widths, strict=True)), self._nothing
        for gpu, free in stock.free.items():
            gpus = self._sums.add(gpus, self._sums.of_gpu(free, tuple(_on_gpu(fit, gpu) for fit in fits)), wanted)
        limits = [([batch.needs.get(name, 0) for batch in self._batches], has) for name, has in stock.spare.items()]
        pairs = () if mixes else combinations(enumerate(self._batches), 2)
        rivals = [(one, other) for (one, first), (other, second) in pairs if first.group is second.group]
        most = {}
        for others in product(*choices[:-1]):
            left = [(has - sum(map(mul, others, takes)), takes[-1]) for takes, has in limits]
            left.append((gpus.most.get(tuple(map(mul, others, widths)), -1), widths[-1]))
            counts = (*others, min([choices[-1][-1], *(has // takes for has, takes in left if takes)]))
            clashes = [other for one, other in rivals if counts[one] and counts[other]]
            if all(has >= 0 for has, _ in left) and all(at == len(others) for at in clashes):
                most[others] = 0 if clashes else counts[-1] - counts[-1] % choices[-1].step
        return self._sums.front(most)

    def _in_line(self, pile: Pile, depth: int) -> tuple[tuple[Front, int], ...]:
        # The commonest first: most units then share most of their running totals.
        return tuple(self._members(pile, depth).most_common())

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
        if (members, counts) not in self._splits:
            self._splits[members, counts] = self._split_among(members, counts)
        return self._splits[members, counts]

    def _split_among(self, members: Sequence[tuple[Front, int]], counts: Counts) -> Shares:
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
        # Slots that take GPUs of their own, wherever those are, can always be seated.
        if not any(batch.stack or batch.inner_runs or batch.consecutive > 1 for batch in self._batches):
            return True
        return all(
            self._seat(part, counts) is not None
            if isinstance(part, Stock)
            else self.can_be_seated(part, self._split(part, depth + 1, counts), depth + 1)
            for whole in pile.parts
            for part, _ in self._pieces(whole, depth + 1)
            for front in self._fronts_of(part)
            for counts in shares.get(front, ())
        )

    def _fronts_of(self, stock: Stock | Pile) -> list[Front]:
        return [fronts[stock] for fronts in (self._mixed, self._fronts) if stock in fronts]

    def loads(self, root: Unit, shares: Shares) -> Loads:
        """Return a place for every slot, given shares that can be seated."""
        loads: Loads = {batch: {} for batch in self._batches}

        def spread(unit: Unit, shares: Shares, wanted: Counts, depth: int) -> None:
            left = {front: own.elements() for front, own in shares.items()}
            for member in chain.from_iterable(map(self._in_pieces, unit.members)):
                offer = next((offer for front in self._fronts_of(member.stock) for offer in left.get(front, ())), ())
                # The offers may add up to more than is needed; the last members in line take less.
                if not any(counts := tuple(map(min, offer, wanted))):
                    continue
                wanted = tuple(map(sub, wanted, counts))
                if isinstance(member, Unit):
                    spread(member, self._split(member.stock, depth + 1, offer), counts, depth + 1)
                    continue
                for batch, seats in (self._seat(member.stock, offer) or {}).items():
                    if count := counts[self._batches.index(batch)]:
                        loads[batch][member] = seats[:count]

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


def _step(batch: Batch, levels: Sequence[str]) -> int:
    """Return the step of a unit that has these levels at and below it."""
    runs = [*batch.inner_runs, *(run for run in batch.outer_runs if run[0] in levels)]
    return math.lcm(batch.node_step, batch.consecutive, *(size for _, size in runs))


def _on_gpu(fit: Fit | None, gpu: int) -> tuple[int, int]:
    """Return how many slots the GPU has room for, and how much of it each keeps from the others."""
    if fit is None or gpu not in fit.room:
        return 0, 1
    return min(fit.room[gpu], fit.ceiling), fit.share if fit.stacks else fit.stock.free[gpu]
