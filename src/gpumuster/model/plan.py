"""The planner's answer."""

from typing import Any, Literal

import attrs

Verdict = Literal["fits", "scaling", "busy", "never", "unknown", "stuck"]

Code = Literal[
    "gpu_count",
    "gpu_fragmented",
    "distinct_gpus",
    "cpu",
    "memory",
    "resource",
    "gpu_model",
    "gpu_memory",
    "label",
    "excluded",
    "unhealthy",
    "topology",
    "unknown_topology",
    "ray_fragmentation",
    "bundle_order",
    "search_budget",
]


@attrs.frozen(kw_only=True)
class PlannedRank:
    """Where one rank goes. `share` is its part of each of `gpus`."""

    role: str
    rank: int
    node: str
    gpus: tuple[int, ...]
    share: float


@attrs.frozen(kw_only=True)
class Cause:
    """One reason why a gang does not fit. `role` is None when it is not down to one role."""

    code: Code
    text: str
    role: str | None = None
    nodes: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class UnmetPreference:
    """An entry of a role's `prefer` that the plan does not meet."""

    role: str
    level: str
    text: str


@attrs.frozen(kw_only=True)
class Plan:
    """A verdict with its evidence: `ranks` when the gang fits, `causes` when it does not."""

    verdict: Verdict
    ranks: tuple[PlannedRank, ...] = ()
    unmet_preferences: tuple[UnmetPreference, ...] = ()
    causes: tuple[Cause, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `muster plan --json` prints."""

        def listed(entry: Any) -> dict[str, Any]:
            fields = attrs.asdict(entry, recurse=False)
            return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}

        return {
            "version": 1,
            "verdict": self.verdict,
            "ranks": [listed(rank) for rank in self.ranks],
            "unmet_preferences": [listed(unmet) for unmet in self.unmet_preferences],
            "causes": [listed(cause) for cause in self.causes],
        }
