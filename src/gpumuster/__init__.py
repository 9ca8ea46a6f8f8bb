"""GPU jobs on Ray start in the right place, or say why not."""

import importlib as _importlib
import typing as _typing

from gpumuster.formats.files import load_cluster, load_gang
from gpumuster.model.cluster import Cluster, Node
from gpumuster.model.errors import ClusterError, InputError, MusterError, PlacementError
from gpumuster.model.gang import Gang, Role
from gpumuster.model.plan import Cause, Plan
from gpumuster.planning.planner import plan

__all__ = [
    "Cause",
    "Cluster",
    "ClusterError",
    "Gang",
    "InputError",
    "MusterError",
    "Node",
    "Placement",
    "PlacementError",
    "Plan",
    "Rank",
    "Role",
    "load_cluster",
    "load_gang",
    "place",
    "plan",
    "wait",
]

if _typing.TYPE_CHECKING:
    from gpumuster.runtime.pending import wait
    from gpumuster.runtime.place import place
    from gpumuster.runtime.placement import Placement, Rank
else:
    # These need Ray, which takes a second to import.
    _LIVE = {"place": "place", "wait": "pending", "Placement": "placement", "Rank": "placement"}

    def __getattr__(name: str) -> object:
        if name not in _LIVE:
            raise AttributeError(f"module 'gpumuster' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"gpumuster.runtime.{_LIVE[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
