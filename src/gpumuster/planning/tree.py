"""One batch on a tree of levels, where whether it fits is a matter of counting."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpumuster.planning.fit import Fit
from gpumuster.planning.hosts import Host, Load
from gpumuster.planning.job import Batch
from gpumuster.planning.ranking import Ranker, Shape


@dataclass(eq=False, slots=True)
class _Unit:
    shape: Shape
    children: Sequence[_Unit] = ()
    host: Host | None = None


class Tree:
    """The nodes that can take a batch, nested by `levels` and by the levels of its rules.

    Each unit takes any multiple of a step up to its capacity. Where levels cross, a unit is cut at the
    borders of the layers above it, and the flags say what still holds.
    """

    def __init__(self, batch: Batch, fits: Mapping[Host, Fit], levels: Sequence[str]) -> None:
        self._batch = batch
        self._fits = fits = {host: fit for host, fit in fits.items() if fit.capacity}
        self._shapes: dict[Hashable, Shape] = {}
        self._layers, nested = _choose_layers(batch, list(fits), levels)
        self._root = self._unit(list(fits), depth=0)
        self.capacity = self._root.shape.capacity
        # No placement holds more than `capacity`:
        self.is_ceiling = batch.runs_nest
        # and one of that many exists:
        self.is_floor = nested.issuperset(set(batch.spread) & set(self._layers))
        # and `load` gives the one that spans the fewest units.
        self.ranks_exactly = self.is_ceiling and self._layers == list(levels) and nested.issuperset(levels)

    def _unit(self, hosts: list[Host], depth: int) -> _Unit:
        if depth == len(self._layers):
            children = [_Unit(self._leaf(self._fits[host]), host=host) for host in hosts]
        else:
            members: dict[Hashable, list[Host]] = {}
            for host in hosts:
                members.setdefault(host.span(self._layers[depth]), []).append(host)
            children = [self._unit(inside, depth + 1) for inside in members.values()]
            children = [child for child in children if child.shape.capacity]
        kinds = Counter(child.shape for child in children)
        key = (depth, frozenset(kinds.items()))
        if key not in self._shapes:
            level = self._layers[depth - 1] if depth else ""
            step = math.lcm(self._batch.runs.get(level, 1), *(shape.step for shape in kinds))
            total = sum(shape.capacity * times for shape, times in kinds.items())
            total = min(total, self._batch.spread.get(level, total))
            self._shapes[key] = Shape(len(self._shapes), step, total - total % step, kinds)
        return _Unit(self._shapes[key], children)

    def _leaf(self, fit: Fit) -> Shape:
        if fit not in self._shapes:
            self._shapes[fit] = Shape(len(self._shapes), fit.step, fit.capacity, {}, fit)
        return self._shapes[fit]

    def load(self, *, ranking_steps: int) -> Load | None:
        """Return a place for every slot, or None. With no steps for ranking, it fills the roomiest units."""
        count = self._batch.count
        if self.capacity < count or count % self._root.shape.step:
            return None
        ranker = Ranker(set(self._fits.values()), ranking_steps) if ranking_steps else None
        return {host: self._fits[host].choose(share) for host, share in _spread(self._root, count, ranker)}


def _spread(unit: _Unit, count: int, ranker: Ranker | None) -> Iterator[tuple[Host, int]]:
    if unit.host is not None:
        yield unit.host, count
        return
    offers = ranker.split(unit.shape, count) if ranker else unit.shape.fill(count)
    taken = Counter[Shape]()
    # The offers may add up to more than is needed; the last units in line take less.
    for child in unit.children:
        amounts = offers.get(child.shape, ())
        if count and taken[child.shape] < len(amounts):
            share = min(count, amounts[taken[child.shape]])
            taken[child.shape] += 1
            count -= share
            yield from _spread(child, share, ranker)


def _choose_layers(batch: Batch, hosts: list[Host], levels: Sequence[str]) -> tuple[list[str], set[str]]:
    """Return the levels from the root down, and those of them whose units the layers above do not cut."""
    ruled = batch.outer_levels
    every = [*levels, *(level for level in ruled if level not in levels)]
    paths = [dict(zip(every, path, strict=True)) for path in set(zip(*_columns(hosts, every), strict=True))]
    units = {level: len({path[level] for path in paths}) for level in every}
    unruled = [level for level in levels if level not in ruled]
    candidates = [
        every,
        sorted(every, key=units.__getitem__),
        [*sorted(ruled, key=units.__getitem__), *unruled],
        # With the longest runs outermost, a cut is just what `together` asks for.
        [*ruled, *unruled],
    ]
    for layers in candidates:
        nested = {
            level
            for depth, level in enumerate(layers, start=1)
            if len({tuple(path[above] for above in layers[:depth]) for path in paths}) == units[level]
        }
        if nested.issuperset(ruled):
            break
    return layers, nested


def _columns(hosts: list[Host], levels: Sequence[str]) -> list[list[Hashable]]:
    return [[host.span(level) for host in hosts] for level in levels]
