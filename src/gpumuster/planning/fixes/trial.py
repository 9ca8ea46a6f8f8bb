"""Planning again with something changed, and finding the least change that is enough."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from gpumuster.model.cluster import Cluster
from gpumuster.model.gang import Gang
from gpumuster.planning.hosts import Host, hosts_of
from gpumuster.planning.job import Job
from gpumuster.planning.milp import Budget
from gpumuster.planning.search import Search

T = TypeVar("T")


class Trial:
    """One gang on one cluster. What the budget does not settle counts as no fit, so no fix is a guess."""

    def __init__(self, gang: Gang, cluster: Cluster) -> None:
        self.gang = gang
        self.cluster = cluster
        self.job = Job.of(gang)
        self.hosts = hosts_of(cluster.nodes, self.job)
        self._search = Search([], Budget(variables=250_000, branches=20_000, seconds=15))

    def fits_on(self, hosts: Sequence[Host]) -> bool:
        return bool(self._search.fits(self.job, hosts))

    def fits_as(self, gang: Gang) -> bool:
        job = Job.of(gang)
        is_counted = set(self.job.resources).issuperset(job.resources)
        return bool(self._search.fits(job, self.hosts if is_counted else hosts_of(self.cluster.nodes, job)))


def first(is_enough: Callable[[int], bool], low: int, high: int) -> int:
    """Return the least number from `low` on that is enough, given that `high` is."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle + 1, high)
    return high


def needed(items: Sequence[T], is_enough: Callable[[Sequence[T]], bool]) -> list[T]:
    """Return a part of the items from which none can be left out, given that all are enough. Early ones stay."""
    kept = list(items[: first(lambda count: is_enough(items[:count]), 1, len(items))])
    for index in reversed(range(len(kept) - 1)):
        fewer = kept[:index] + kept[index + 1 :]
        kept = fewer if fewer and is_enough(fewer) else kept
    return kept
