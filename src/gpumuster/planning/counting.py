"""Whether a job fits, settled on kinds of node and unit alone."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

from gpumuster.planning.fit import Fitter
from gpumuster.planning.fleet import Draft, Fleet
from gpumuster.planning.fronts import Fronts, Shares, Sums
from gpumuster.planning.job import Batch, Job
from gpumuster.planning.milp import Budget, TooLarge
from gpumuster.planning.order import Loads
from gpumuster.planning.sharing import share_out
from gpumuster.planning.span import Supply
from gpumuster.planning.tree import Shapes

_FRONT_STEPS = 1_000_000
# A small cluster is placed node by node sooner than the solver is imported.
_FEW_NODES = 32


class Counting:
    """It remembers its work, so that asking again after a small change costs little."""

    def __init__(self, budget: Budget) -> None:
        self.fitter = Fitter()
        self._budget = budget
        self._sums = Sums(_FRONT_STEPS)
        self._shapes: dict[Hashable, Shapes] = {}
        self._verdicts: dict[Hashable, bool | None] = {}

    def fits(self, job: Job, fleet: Fleet | Draft) -> bool | None:
        """Return None if counting cannot tell."""
        layers = fleet.layers(job.ruled_levels, job.ruled_levels)
        if not layers.all_nest:
            return self._fits(job, fleet)
        key = (job, layers, fleet.pile(layers.levels))
        if key not in self._verdicts:
            self._verdicts[key] = self._fits(job, fleet)
        return self._verdicts[key]

    def room(self, batch: Batch, fleet: Fleet | Draft) -> int:
        """Return how many of the batch's slots would fit if it had the fleet to itself."""
        return self._count(batch, fleet)[0]

    def _count(self, batch: Batch, fleet: Fleet | Draft) -> tuple[int, Shapes]:
        layers = fleet.layers(batch.outer_levels, batch.outer_levels)
        if (shapes := self._shapes.get((batch, layers))) is None:
            shapes = self._shapes[batch, layers] = Shapes(batch, layers, self.fitter)
        return shapes.capacity(fleet.pile(layers.levels)), shapes

    def _alone(self, batch: Batch, fleet: Fleet | Draft) -> bool | None:
        room, shapes = self._count(batch, fleet)
        return room >= batch.count if shapes.is_ceiling and (shapes.is_floor or room < batch.count) else None

    def _fits(self, job: Job, fleet: Fleet | Draft) -> bool | None:
        if len(job.batches) == 1:
            return self._alone(job.batches[0], fleet)
        if any(self._alone(batch, fleet) is False for batch in (*job.batches, *job.longer_roles)):
            return False
        supply = Supply(job.batches, fleet.stocks, self.fitter)
        if supply.total(fleet.stocks) < supply.need:
            return False
        if len(job.groups) == 1 and (filled := job.groups[0].filled) and self._alone(filled, fleet):
            return True
        found = self._shares(job, fleet)
        return None if found == "unknown" else found != "none"

    def loads(self, job: Job, fleet: Fleet) -> Loads | None:
        """Return a place for every slot of several batches, if counting finds one."""
        found = self._shares(job, fleet)
        if isinstance(found, str):
            return None
        fronts, shares = found
        return fronts.loads(fleet.root(fleet.layers(job.ruled_levels, job.ruled_levels).levels), shares)

    def _shares(self, job: Job, fleet: Fleet | Draft) -> tuple[Fronts, Shares] | Literal["none", "unknown"]:
        layers = fleet.layers(job.ruled_levels, job.ruled_levels)
        if not layers.all_nest or not all(batch.runs_nest for batch in job.batches):
            return "unknown"
        root = fleet.pile(layers.levels)
        budget = self._budget if sum(fleet.stocks.values()) > _FEW_NODES else None
        try:
            for batches, apart, proves_none, proves_fit in _readings(job):
                supply = Supply(batches, fleet.stocks, self.fitter)
                fronts = Fronts(supply, layers.levels, self.fitter, self._sums, apart=apart)
                shares = share_out(fronts.members(root), fronts.wanted, budget)
                if shares == "none" and proves_none:
                    return "none"
                if not isinstance(shares, str) and proves_fit and fronts.can_be_seated(root, shares):
                    return fronts, shares
        except TooLarge:
            pass
        return "unknown"


def _readings(job: Job) -> Iterator[tuple[Sequence[Batch], bool, bool, bool]]:
    """Yield batches, whether those of a group keep apart, and whether they ask no more, and no less, than the job."""
    is_regular = all(group.is_regular for group in job.groups)
    yield job.batches, False, True, is_regular
    if not is_regular:
        if all(group.cuts_cleanly for group in job.groups):
            yield job.batches, True, False, True
        filled = [group.filled for group in job.groups if group.filled]
        if len(filled) == len(job.groups) > 1:
            yield filled, False, False, True
