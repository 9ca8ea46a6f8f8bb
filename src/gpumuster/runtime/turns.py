"""A gang's presence in the cluster while it waits."""

from __future__ import annotations

from gpumuster.model.gang import Gang
from gpumuster.model.plan import Plan
from gpumuster.planning.fixes import plan
from gpumuster.runtime.observe import Observer, Planner
from gpumuster.runtime.view import View


class Turn:
    """Use as a context manager around the whole wait, and plan through it."""

    def __init__(self, gang: Gang, observer: Observer, planner: Planner = plan) -> None:
        self._gang, self._observer, self._planner = gang, observer, planner

    def __enter__(self) -> Turn:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def plan(self) -> tuple[Plan, View]:
        return self._observer.plan(self._gang, self._planner)
