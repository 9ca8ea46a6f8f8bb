"""The fewest holders whose end would let the gang in."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import combinations, islice

from gpumuster.model import words
from gpumuster.model.amounts import to_units
from gpumuster.model.cluster import altered, capacity, held
from gpumuster.model.levels import NODE
from gpumuster.model.plan import Fix
from gpumuster.planning.evidence import gpu_needed
from gpumuster.planning.fit import Fitter
from gpumuster.planning.fixes.trial import Trial, needed
from gpumuster.planning.hosts import Host, gpu_totals, hosts_of
from gpumuster.planning.tree import Tree

# The search for a smaller set. Replans are counted in nodes, so that a large cluster gets fewer.
_SETS_TRIED = 20_000
_NODES_REPLANNED = 20_000
_MOST_REPLANS = 1_100


def release(trial: Trial, spared: Collection[str] = ()) -> Fix | None:
    """Return None if releasing cannot help, or only by ending holders that are to be `spared`."""
    holdings = _Holdings(trial, spared)
    if not holdings.gpu or not holdings.opens(list(holdings.gpu)):
        return None
    found = min((needed(order, holdings.opens) for order in holdings.orders()), key=len)
    holders = tuple(sorted(holdings.fewer_than(len(found)) or found, key=words.natural_key))
    return Fix(kind="release", holders=holders, text=f"End {words.some(holders, most=6)}.")


class _Holdings:
    def __init__(self, trial: Trial, spared: Collection[str]) -> None:
        self._trial = trial
        idle = hosts_of(trial.cluster.nodes, trial.job, idle=True)
        self._fitter = Fitter()
        usable = {host.position for batch in trial.job.batches for host in self._fitter.fits(batch, idle)}
        self._on: dict[str, set[int]] = {}
        # What each holder has of healthy GPU, on the nodes that the gang could use.
        self.gpu = Counter[str]()
        for host in trial.hosts:
            for use in host.node.used if host.position in usable else ():
                if use.by not in spared:
                    self._on.setdefault(use.by, set()).add(host.position)
                    healthy = host.stock.healthy_free()
                    self.gpu[use.by] += sum(to_units(share) for gpu, share in use.gpu.items() if gpu in healthy)
        free = gpu_totals(host for host in trial.hosts if host.position in usable)[1]
        self._missing = gpu_needed(trial.job, {host.stock for host in trial.hosts}) - free

    def _frees_enough(self, holders: Iterable[str]) -> bool:
        return sum(map(self.gpu.__getitem__, holders)) >= self._missing

    def opens(self, holders: Sequence[str]) -> bool:
        return self._frees_enough(holders) and self._trial.fits_on(self._without(holders, self._trial.hosts))

    def _without(self, holders: Iterable[str], hosts: Sequence[Host]) -> list[Host]:
        gone = set(holders)
        touched = {position for by in gone for position in self._on[by]}
        nodes = (
            altered(host.node, used=tuple(use for use in host.node.used if use.by not in gone))
            for host in hosts
            if host.position in touched
        )
        stocks = {host.node.name: host.stock for host in hosts_of(nodes, self._trial.job)}
        return [
            Host(host.node, stocks[host.node.name], host.position) if host.position in touched else host
            for host in hosts
        ]

    def fewer_than(self, count: int) -> tuple[str, ...] | None:
        """Return a smallest set of fewer holders that opens, if the budget finds one."""
        largest_first = [by for by, _ in self.gpu.most_common()]
        replans = min(_MOST_REPLANS, _NODES_REPLANNED // len(self._trial.hosts))
        best = None
        # If no set of one size opens, no smaller one does.
        for size in range(count - 1, 0, -1):
            if not self._frees_enough(largest_first[:size]):
                break
            sets = filter(self._frees_enough, islice(combinations(largest_first, size), _SETS_TRIED))
            opening = next(filter(self.opens, islice(sets, replans)), None)
            if opening is None:
                break
            best = opening
        return best and tuple(needed(best, self.opens))

    def orders(self) -> list[list[str]]:
        """Return the holders in orders that are likely to have a small set at the front."""
        largest_first = [by for by, _ in self.gpu.most_common()]
        order = self._by_yield(NODE, self._by_weight(largest_first), in_nodes_only=True)
        orders = [order, largest_first]
        for level in dict.fromkeys(level for batch in self._trial.job.batches for level in batch.outer_levels):
            orders.insert(0, self._by_yield(level, order, in_nodes_only=False))
        return orders

    def _by_weight(self, holders: list[str]) -> list[str]:
        """Order by the largest part of any resource that a holder has, since GPU need not be what is short."""
        weight = defaultdict[str, float](float)
        for host in self._trial.hosts:
            for use in host.node.used:
                parts = [units / (capacity(host.node, name) or units) for name, units in held(use).items()]
                weight[use.by] += max([*parts, sum(use.gpu.values()) / max(1, len(host.stock.free))])
        return sorted(holders, key=lambda by: -weight[by])

    def _by_yield(self, level: str, order: list[str], *, in_nodes_only: bool) -> list[str]:
        """Put first the units of a level where ending few holders makes much room."""
        units: dict[Hashable, list[Host]] = {}
        for host in self._trial.hosts:
            units.setdefault(host.span(level), []).append(host)
        lacking = 1 - self._room(self._trial.hosts, in_nodes_only)
        lacking = lacking if lacking > 0 else 1
        place = {by: number for number, by in enumerate(order)}
        offers = []
        for hosts in units.values():
            own = sorted({use.by for host in hosts for use in host.node.used if use.by in place}, key=place.__getitem__)
            if own:
                now = self._room(hosts, in_nodes_only)
                gains = [
                    min(lacking, self._room(self._without(own[:count], hosts), in_nodes_only) - now) / count
                    for count in range(1, len(own) + 1)
                ]
                offers.append((max(gains), own[: gains.index(max(gains)) + 1]))
        offers.sort(key=lambda offer: -offer[0])
        return list(dict.fromkeys([*(by for gain, holders in offers if gain > 0 for by in holders), *order]))

    def _room(self, hosts: Sequence[Host], in_nodes_only: bool) -> float:
        """Return the mean part of each batch that has room, were it alone."""
        batches, total = self._trial.job.batches, 0.0
        for batch in batches:
            fits = self._fitter.fits(batch, hosts)
            slots = sum(fit.capacity for fit in fits.values()) if in_nodes_only else Tree(batch, fits, []).capacity
            total += slots / batch.count
        return total / len(batches)
