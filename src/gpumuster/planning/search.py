"""Whether a job fits on some hosts, and where: counting first, then construction, then the solver."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gpumuster.planning import exact
from gpumuster.planning.construct import Constructor
from gpumuster.planning.exact import Outcome
from gpumuster.planning.fit import Fit, Fitter
from gpumuster.planning.hosts import Host, Seating
from gpumuster.planning.job import Batch, Job
from gpumuster.planning.milp import Budget
from gpumuster.planning.order import seat_ranks
from gpumuster.planning.span import Supply, span_of
from gpumuster.planning.tree import Tree

# Of the units that could hold a gang with `together`, this many that do are compared.
_UNITS_COMPARED = 16
_RANKING_STEPS = 40_000_000
# Ranking several roles is much harder than ranking one, and need only be as good as the budget allows.
_VARIABLES_FOR_RANKING_ROLES = 1_500


def verdict_budget() -> Budget:
    return Budget(variables=250_000, branches=50_000, seconds=30)


def ranking_budget() -> Budget:
    return Budget(variables=20_000, branches=2_000, seconds=5)


@dataclass
class Search:
    """Questions about one cluster that draw on one budget."""

    levels: Sequence[str]
    budget: Budget = field(default_factory=verdict_budget)
    ranking: Budget = field(default_factory=ranking_budget)

    def fits(self, job: Job, hosts: Sequence[Host]) -> bool | None:
        """Return None if the budget ran out."""
        if len(job.batches) == 1:
            batch = job.batches[0]
            tree = Tree(batch, Fitter().fits(batch, hosts), [])
            if tree.is_ceiling and (tree.is_floor or tree.capacity < batch.count):
                return tree.capacity >= batch.count
        outcome = replace(self, levels=[])._solve(job, hosts, ranked=False)
        return None if outcome == "unknown" else outcome != "none"

    def best(self, job: Job, hosts: Sequence[Host]) -> Outcome:
        return self._solve(job, hosts, ranked=True)

    def _solve(self, job: Job, hosts: Sequence[Host], *, ranked: bool) -> Outcome:
        fitter = Fitter()
        if not job.together or len(job.batches) == 1:
            return self._solve_on(job, hosts, fitter, ranked)
        found: list[Seating] = []
        refusal: Outcome = "none"
        for cell in self._distinct_cells(job, hosts, fitter):
            outcome = self._solve_on(job, cell, fitter, ranked)
            if not isinstance(outcome, str):
                found.append(outcome)
                if not ranked or len(found) == _UNITS_COMPARED:
                    break
            elif outcome == "unknown":
                refusal = outcome
        return min(found, key=lambda seating: span_of(seating, self.levels)) if found else refusal

    def _distinct_cells(self, job: Job, hosts: Sequence[Host], fitter: Fitter) -> Iterator[list[Host]]:
        """Yield one of each kind of place that the gang's `together` allows, the most promising first."""
        cells: dict[tuple[str | None, ...], list[Host]] = {}
        for host in hosts:
            cells.setdefault(tuple(map(host.unit, job.together)), []).append(host)
        levels = [*self.levels, *(level for batch in job.batches for level in batch.outer_levels)]
        fits = {batch: fitter.fits(batch, hosts) for batch in job.batches}
        kinds: dict[Hashable, list[Host]] = {}
        for units, cell in cells.items():
            if None not in units:
                numbers: dict[Hashable, int] = {}
                layout = tuple(
                    numbers.setdefault((level, host.span(level)), len(numbers)) for host in cell for level in levels
                )
                kinds.setdefault((layout, tuple(own.get(host) for host in cell for own in fits.values())), cell)

        def promise(cell: list[Host]) -> tuple[tuple[int, ...], int]:
            supply = Supply({batch: {host: own[host] for host in cell if host in own} for batch, own in fits.items()})
            return supply.least_span(self.levels), sum(supply.on_host.values())

        yield from sorted(kinds.values(), key=promise)

    def _solve_on(self, job: Job, hosts: Sequence[Host], fitter: Fitter, ranked: bool) -> Outcome:
        fits = {batch: fitter.fits(batch, hosts) for batch in job.batches}
        trees = {batch: Tree(batch, own, self.levels) for batch, own in fits.items()}
        if any(tree.is_ceiling and tree.capacity < batch.count for batch, tree in trees.items()):
            return "none"
        if len(trees) == 1:
            ((batch, tree),) = trees.items()
            load = tree.load(ranking_steps=_RANKING_STEPS if ranked else 0)
            seating = seat_ranks(job, {batch: load}, self.levels) if load else None
            if seating and (tree.ranks_exactly or not ranked):
                return seating
            return self._finish(job, seating, Supply(fits), ranked)
        return self._solve_several(job, hosts, fitter, fits, trees, ranked)

    def _solve_several(
        self,
        job: Job,
        hosts: Sequence[Host],
        fitter: Fitter,
        fits: dict[Batch, dict[Host, Fit]],
        trees: dict[Batch, Tree],
        ranked: bool,
    ) -> Outcome:
        supply = Supply(fits)
        if supply.is_short() or _a_longer_role_cannot_fit(job, hosts, fitter):
            return "none"
        constructor = Constructor(job, self.levels, fitter, {batch: tree.capacity for batch, tree in trees.items()})
        seating = constructor.any_seating(hosts)
        if seating and ranked:
            seating = constructor.improve(seating, supply)
        return self._finish(job, seating, supply, ranked)

    def _finish(self, job: Job, seating: Seating | None, supply: Supply, ranked: bool) -> Outcome:
        """Let the solver find a placement where there is none yet, and a better one where there may be."""
        hosts = sorted(supply.on_host, key=lambda host: host.position)
        outcome = seating or exact.solve(job, hosts, self.levels, self.budget, ranked=False)
        if isinstance(outcome, str) or not ranked:
            return outcome
        span = span_of(outcome, self.levels)
        if span == supply.least_span(self.levels):
            return outcome
        if len(job.batches) > 1:
            self.ranking.variables = _VARIABLES_FOR_RANKING_ROLES
        better = exact.solve(job, hosts, self.levels, self.ranking, ranked=True)
        return better if not isinstance(better, str) and span_of(better, self.levels) < span else outcome


def _a_longer_role_cannot_fit(job: Job, hosts: Sequence[Host], fitter: Fitter) -> bool:
    """Count for each role that runs on past the end of one that it is colocated with."""
    for group in job.groups:
        for last in group.batches[1:]:
            whole = Batch(group, 0, last.start + last.count, last.asks)
            tree = Tree(whole, fitter.fits(whole, hosts), [])
            if tree.is_ceiling and tree.capacity < whole.count:
                return True
    return False
