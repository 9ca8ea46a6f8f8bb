"""Hosts sorted into kinds of node and of unit, so that a question costs as much as there are kinds."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from gpumuster.model.levels import GPU_MODEL, NODE
from gpumuster.planning.hosts import Host, Stock, copy_of
from gpumuster.planning.layers import Layers, Path, layers_of

Levels = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Pile:
    """What a unit has to give: so many members with each stock. Like units share one object."""

    parts: Mapping[Stock | Pile, int]


@dataclass(eq=False, slots=True)
class Unit:
    name: Hashable
    stock: Pile
    members: Sequence[Unit] | Sequence[Host]


class Fleet:
    """Hosts that stay as they are."""

    def __init__(self, hosts: Iterable[Host]) -> None:
        self.hosts = list(hosts)
        self._roots: dict[Levels, Unit] = {}
        self._by_path: dict[Levels, dict[Path, Pile]] = {}
        self._layers: dict[tuple[Levels, Levels], Layers] = {}
        self._piles: dict[Hashable, Pile] = {}

    @cached_property
    def stocks(self) -> Mapping[Stock, int]:
        return Counter([host.stock for host in self.hosts])

    def root(self, levels: Levels) -> Unit:
        """Return the hosts nested by these levels. Where they cross, a unit is cut at the borders of those above."""
        if levels not in self._roots:
            self._roots[levels] = self._unit(None, self.hosts, levels)
        return self._roots[levels]

    def pile(self, levels: Levels) -> Pile:
        return self.root(levels).stock

    def _unit(self, name: Hashable, hosts: list[Host], levels: Levels) -> Unit:
        members: Sequence[Unit] | Sequence[Host] = hosts
        if levels:
            members = [self._unit(unit, inside, levels[1:]) for unit, inside in by_span(hosts, levels[0]).items()]
        stocks = tuple([member.stock for member in members])
        if (pile := self._piles.get(stocks)) is None:
            pile = self._piles[stocks] = self.pile_of(Counter(stocks))
        return Unit(name, pile, members)

    def kinds_of_unit(self, level: str) -> list[tuple[Mapping[Stock, int], int]]:
        """Return the stocks in each kind of unit of `node` or a wider level, and how many units are of that kind."""
        if level == NODE:
            return [({stock: 1}, times) for stock, times in self.stocks.items()]
        return [(pile.parts, times) for pile, times in self.pile((level,)).parts.items()]  # type: ignore[union-attr,misc]

    def pile_of(self, parts: Mapping[Stock | Pile, int]) -> Pile:
        return self._piles.setdefault(frozenset(parts.items()), Pile(parts))

    def piles(self, levels: Levels) -> Mapping[Path, Pile]:
        """Return every unit's pile, by the way to it from the root."""
        if levels not in self._by_path:
            self._by_path[levels] = {path: unit.stock for path, unit in _units(self.root(levels))}
        return self._by_path[levels]

    def cells(self, levels: Levels) -> list[tuple[Path, Sequence[Host]]]:
        """Return the hosts that share a unit of every level."""
        units = _units(self.root(levels))
        return [
            (path, cast(Sequence[Host], unit.members))
            for path, unit in units
            if len(path) == len(levels) and unit.members
        ]

    def layers(self, levels: Levels, ruled: Levels) -> Layers:
        if len(levels) < 2:
            return Layers(levels, frozenset(levels))
        if (levels, ruled) not in self._layers:
            paths = [path for path, _ in self.cells(levels)]
            self._layers[levels, ruled] = layers_of(levels, ruled, paths)
        return self._layers[levels, ruled]


class Draft:
    """A fleet with changes, to ask what if. A change costs the same however large the fleet."""

    def __init__(self, base: Fleet) -> None:
        self._base = base
        self._restocked: dict[Host, Stock | None] = {}
        self._added: dict[Host, int] = {}
        self._piles: dict[Levels, dict[Path, Pile]] = {}
        self._swaps: dict[Hashable, Pile] = {}

    def restock(self, host: Host, stock: Stock | None) -> None:
        """Give one of the fleet's hosts another stock or, with None, take it away."""
        before, self._restocked[host] = self._restocked.get(host, host.stock), stock
        for levels in self._piles if stock is not before else ():
            self._swap(levels, host, before, stock)

    def add(self, host: Host, count: int) -> None:
        """Add this many copies of a host that is not in the fleet, in the units that it names."""
        self._added[host] = count
        for levels in self._piles:
            self._swap(levels, host, None, host.stock, count)

    @property
    def stocks(self) -> Mapping[Stock, int]:
        return self.pile(()).parts  # type: ignore[return-value]

    def pile(self, levels: Levels) -> Pile:
        if levels not in self._piles:
            self._piles[levels] = dict(self._base.piles(levels))
            for host, stock in self._restocked.items():
                self._swap(levels, host, host.stock, stock)
            for host, count in self._added.items():
                self._swap(levels, host, None, host.stock, count)
        return self._piles[levels][()]

    def _swap(
        self, levels: Levels, host: Host, old: Stock | Pile | None, new: Stock | Pile | None, count: int = 1
    ) -> None:
        """Put `count` new members for an old one in the host's narrowest unit, and so on up to the root."""
        piles, path = self._piles[levels], tuple(map(host.span, levels))
        for depth in range(len(path), -1, -1):
            before = piles.get(unit := path[:depth])
            if (after := self._swaps.get(key := (before, old, new, count))) is None:
                after = self._swaps[key] = self._base.pile_of(_swapped(before.parts if before else {}, old, new, count))
            piles[unit], old, new, count = after, before, after, 1

    def layers(self, levels: Levels, ruled: Levels) -> Layers:
        if len(levels) < 2 or not self._added:
            return self._base.layers(levels, ruled)
        self.pile(levels)
        return layers_of(levels, ruled, [path for path in self._piles[levels] if len(path) == len(levels)])

    def written_out(self) -> Fleet:
        if not self._restocked and not self._added:
            return self._base
        hosts = [
            host if stock is host.stock else Host(host.node, stock, host.position)
            for host in self._base.hosts
            if (stock := self._restocked.get(host, host.stock))
        ]
        added = [(host, number) for host, count in self._added.items() for number in range(count)]
        for position, (host, number) in enumerate(added, start=len(self._base.hosts)):
            hosts.append(Host(copy_of(host.node, number), host.stock, position))
        return Fleet(hosts)


def as_fleet(hosts: Fleet | Draft | Sequence[Host]) -> Fleet:
    if isinstance(hosts, Draft):
        return hosts.written_out()
    return hosts if isinstance(hosts, Fleet) else Fleet(hosts)


def by_span(hosts: Iterable[Host], level: str) -> dict[Hashable, list[Host]]:
    """Return the hosts of each unit of the level, where one with no value is its own."""
    units = defaultdict[Hashable, list[Host]](list)
    if level in (NODE, GPU_MODEL):
        for host in hosts:
            units[host.span(level)].append(host)
    else:
        # The same, without two calls for each of very many hosts.
        for host in hosts:
            units[host.node.topology.get(level) or host.position].append(host)
    return units


def _units(unit: Unit, path: Path = ()) -> Iterator[tuple[Path, Unit]]:
    yield path, unit
    for member in unit.members:
        if not isinstance(member, Unit):
            return
        yield from _units(member, (*path, member.name))


def _swapped(
    parts: Mapping[Stock | Pile, int], old: Stock | Pile | None, new: Stock | Pile | None, count: int
) -> dict[Stock | Pile, int]:
    swapped = dict(parts)
    if new:
        swapped[new] = swapped.get(new, 0) + count
    if old:
        swapped[old] -= 1
        if not swapped[old]:
            del swapped[old]
    return swapped
