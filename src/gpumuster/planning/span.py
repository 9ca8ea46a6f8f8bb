"""How many units a placement spans, and how few it could."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate

from gpumuster.model.amounts import WHOLE
from gpumuster.model.levels import IN_NODE, NODE
from gpumuster.planning.fit import Fit
from gpumuster.planning.hosts import Host, Seating
from gpumuster.planning.job import Batch

Span = tuple[int, ...]


def span_of(seating: Seating, levels: Sequence[str]) -> Span:
    """Return the units in use at each level, widest first. Lower is better."""
    seats = {entry for ranks in seating.values() for entry in ranks}
    hosts = {host for host, _ in seats}
    return (
        *(len({host.span(level) for host in hosts}) for level in (*levels, NODE)),
        *(len({(host, host.stock.span_of(level, gpu)) for host, seat in seats for gpu in seat}) for level in IN_NODE),
    )


class Supply:
    """The GPU that a gang needs at the least and that each node has at the most, rules aside.

    A slot that does not stack uses a GPU up for the rest of the gang, so it counts as a whole one, and so
    does any GPU on which such a slot could sit.
    """

    def __init__(self, fits: Mapping[Batch, Mapping[Host, Fit]]) -> None:
        self._fits = fits
        self.need = sum(
            batch.count
            * batch.width
            * min((fit.share if fit.stacks else WHOLE for fit in set(own.values())), default=WHOLE)
            for batch, own in fits.items()
        )
        by_host: dict[Host, list[Fit]] = {}
        for own in fits.values():
            for host, fit in own.items():
                by_host.setdefault(host, []).append(fit)
        kinds = {kind: _worth(kind) for kind in set(map(tuple, by_host.values()))}
        self._on_gpu = {host: kinds[tuple(own)][0] for host, own in by_host.items()}
        self.on_host = {host: kinds[tuple(own)][1] for host, own in by_host.items()}

    def is_short(self) -> bool:
        return sum(self.on_host.values()) < self.need

    def least_span(self, levels: Sequence[str]) -> Span:
        """Return a span that no placement can beat at any level."""
        least = []
        for level in (*levels, NODE):
            demands = [(self.on_host, self.need)]
            demands += [
                ({host: fit.ceiling for host, fit in own.items()}, batch.count) for batch, own in self._fits.items()
            ]
            least.append(
                max(_fewest(((host.span(level), has) for host, has in room.items()), need) for room, need in demands)
            )
        for level in IN_NODE:
            units = (
                ((host, host.stock.span_of(level, gpu)), worth)
                for host, gpus in self._on_gpu.items()
                for gpu, worth in gpus.items()
            )
            gpus_everywhere = all(batch.width for batch in self._fits)
            least.append(max(_fewest(units, self.need), least[len(levels)] if gpus_everywhere else 0))
        return tuple(least)


def _worth(fits: Sequence[Fit]) -> tuple[dict[int, int], int]:
    on_gpu: dict[int, int] = {}
    for fit in fits:
        for gpu in fit.room:
            on_gpu[gpu] = max(on_gpu.get(gpu, 0), fit.stock.free[gpu] if fit.stacks else WHOLE)
    usable = sum(fit.ceiling * fit.batch.width * (fit.share if fit.stacks else WHOLE) for fit in fits)
    return on_gpu, min(usable, sum(on_gpu.values()))


def _fewest(amounts: Iterable[tuple[Hashable, int]], need: int) -> int:
    units = Counter[Hashable]()
    for unit, amount in amounts:
        units[unit] += amount
    return sum(total < need for total in accumulate(sorted(units.values(), reverse=True), initial=0))
