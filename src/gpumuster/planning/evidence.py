"""The facts that a cause quotes: what is needed, what is free, where, and who holds the rest."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from gpumuster.model.amounts import GPU, to_units
from gpumuster.model.cluster import held
from gpumuster.planning.fit import Fit, Fitter
from gpumuster.planning.hosts import Host, Stock, gpu_totals, name_of
from gpumuster.planning.job import Ask, Batch, Job
from gpumuster.planning.relaxations import Rule
from gpumuster.planning.rules import suits_hardware, suits_node
from gpumuster.planning.tree import Tree


def gpu_needed(job: Job, stocks: Iterable[Stock]) -> int:
    """Return the units of GPU that the gang needs. A share given as memory is that of the largest GPU."""
    largest = max((stock.gpu_memory or 0 for stock in stocks), default=0)
    return sum(ask.ranks * ask.width * (ask.share(largest) or 1) for ask in job.asks)


class Evidence:
    def __init__(self, job: Job, hosts: Sequence[Host], *, is_idle: bool = False) -> None:
        self.job = job
        self.hosts = hosts
        self.is_idle = is_idle
        self.stocks = Counter(host.stock for host in hosts)
        self.gpu_needed = gpu_needed(job, self.stocks)
        self.gpu_registered, self.gpu_free = gpu_totals(hosts)
        self.gpu_unhealthy = (
            sum(times * sum(stock.free.values()) for stock, times in self.stocks.items()) - self.gpu_free
        )

    @cached_property
    def fits(self) -> dict[Batch, dict[Host, Fit]]:
        return {batch: Fitter().fits(batch, self.hosts) for batch in self.job.batches}

    def asks(self, roles: Collection[str]) -> list[Ask]:
        """Return these roles, or all of them if none is named."""
        return [ask for ask in self.job.asks if not roles or ask.name in roles]

    def batches(self, roles: Collection[str]) -> list[Batch]:
        asks = self.asks(roles)
        return [batch for batch in self.job.batches if any(ask in asks for ask in batch.asks)]

    def usable(self, roles: Collection[str]) -> list[Host]:
        """Return the hosts with room for a rank of these roles."""
        usable = {host for batch in self.batches(roles) for host in self.fits[batch]}
        return [host for host in self.hosts if host in usable]

    def qualifying(self, roles: Collection[str]) -> list[Host]:
        """Return the hosts that these roles may use, whether or not they have room."""
        asks = self.asks(roles)
        return [
            host
            for host in self.hosts
            if any(
                (host.stock.free or not ask.width)
                and suits_hardware(ask, host.stock)
                and suits_node(self.job, ask, host)
                for ask in asks
            )
        ]

    def room(self, batch: Batch) -> int:
        """Return how many of the batch's slots would fit if it had the cluster to itself."""
        return Tree(batch, self.fits[batch], []).capacity

    def held_back(self, rule: Rule) -> list[Host]:
        """Return the hosts that would take more of the gang without this rule."""
        lifted = Evidence(rule.lift(self.job), self.hosts)
        before, after = self._slots_by_host(rule.roles), lifted._slots_by_host(rule.roles)
        return [host for host in self.hosts if after[host] > before[host]]

    def _slots_by_host(self, roles: Collection[str]) -> Counter[Host]:
        slots = Counter[Host]()
        for batch in self.batches(roles):
            slots.update({host: fit.ceiling for host, fit in self.fits[batch].items()})
        return slots

    def holders(self, resource: str, hosts: Iterable[Host]) -> dict[str, dict[Host, int]]:
        """Return how much of a resource each holder has on each of these hosts, the largest holder first."""
        holders: dict[str, Counter[Host]] = {}
        for host in () if self.is_idle else hosts:
            for use in host.node.used:
                units = sum(map(to_units, use.gpu.values())) if resource == GPU else held(use).get(resource)
                if units:
                    holders.setdefault(use.by, Counter())[host] += units
        return dict(sorted(holders.items(), key=lambda holder: -holder[1].total()))


def names(hosts: Iterable[Host]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name_of(host.node) for host in hosts))
