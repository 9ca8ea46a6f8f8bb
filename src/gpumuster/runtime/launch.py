"""Running one process for each rank of a placement, until they finish or one fails."""

from __future__ import annotations

import inspect
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from gpumuster.model import hostlists, words
from gpumuster.model.errors import ClusterError
from gpumuster.model.gang import Gang
from gpumuster.remote import launcher, supervisor
from gpumuster.runtime import probes
from gpumuster.runtime.placement import Placement, Rank, thread_binder, variables

logger = logging.getLogger("gpumuster")

RankKey = tuple[str, int]
# Gets the rank, "out" or "err", and bytes, which are empty at the end of the stream.
Sink = Callable[[RankKey, str, bytes], None]

_POLL_SECONDS = 0.1
# Ranks get 5 s after SIGTERM. One that outlasts SIGKILL is stuck in the kernel, and is not waited for.
_STOP_SECONDS = 15
_REPORT_STARTUP_EVERY = 30


@dataclass
class Result:
    statuses: dict[RankKey, int] = field(default_factory=dict)
    failed: Rank | None = None  # the first rank to fail

    @property
    def status(self) -> int:
        return 0 if self.failed is None else self.statuses[self.failed.role, self.failed.rank]


class Launch:
    """One launcher actor on each node. They live in the placement's group, so they end with it."""

    def __init__(self, gang: Gang, placement: Placement, sink: Sink, tick: Callable[[], None]) -> None:
        self._gang = gang
        self._placement = placement
        self._sink = sink
        self._tick = tick
        self._ranks = {(rank.role, rank.rank): rank for ranks in placement.values() for rank in ranks}
        self._actors: dict[str, Any] = {}
        self._polls: dict[Any, str] = {}
        self._result = Result()
        self._failures: list[tuple[float, RankKey]] = []
        self._stop_at: float | None = None
        # If every role is a service, none is ended for the others' sake.
        essential = {key for key in self._ranks if not gang.roles[key[0]].service}
        self._awaited = essential or set(self._ranks)

    def run(
        self, commands: Mapping[str, Sequence[str]], runtime_env: Mapping[str, Any], env: Mapping[str, str]
    ) -> Result:
        """Return once nothing of any rank is left. Raises ClusterError if a node's launcher is lost."""
        specs = self._specs(commands, env)
        self._start_launchers(runtime_env)
        try:
            self._call_all("start", specs)
            self._follow()
        finally:
            self._wind_down()
        if self._failures:
            self._result.failed = self._ranks[min(self._failures)[1]]
        return self._result

    def _specs(self, commands: Mapping[str, Sequence[str]], env: Mapping[str, str]) -> dict[str, list[dict[str, Any]]]:
        specs: dict[str, list[dict[str, Any]]] = {}
        for name, role in self._gang.roles.items():
            own = role.visible == "own" or role.stack or (role.gpu or 0) > 1
            for node, on_node in groupby(self._placement[name], key=lambda rank: rank.node):
                ranks = list(on_node)
                of_role = [ordinal for rank in ranks for ordinal in rank.ordinals]
                specs.setdefault(node, []).extend(
                    {
                        "key": (name, rank.rank),
                        "argv": list(commands[name]),
                        "env": {**env, **variables(rank, sees_only_its_own=own)},
                        "ordinals": rank.ordinals if own else of_role,
                        "bind": thread_binder(rank) if role.bind else None,
                    }
                    for rank in ranks
                )
        return specs

    def _start_launchers(self, runtime_env: Mapping[str, Any]) -> None:
        probes.ship_by_value(launcher)
        env_vars = {**(runtime_env.get("env_vars") or {}), launcher.KEEP_VISIBLE_DEVICES: "0"}
        actor = ray.remote(num_cpus=0, runtime_env={**runtime_env, "env_vars": env_vars})(launcher.Launcher)
        source = inspect.getsource(supervisor)
        for node, rank in {rank.node: rank for rank in self._ranks.values()}.items():
            inside = PlacementGroupSchedulingStrategy(rank.placement_group, rank.bundle_index)
            self._actors[node] = actor.options(scheduling_strategy=inside).remote(source)
        # No rank starts before every node is able to, so that a slow one cannot time a rendezvous out.
        self._call_all("ready", None)

    def _call_all(self, method: str, arguments: Mapping[str, Any] | None) -> None:
        calls = {
            getattr(actor, method).remote(*([arguments[node]] if arguments else [])): node
            for node, actor in self._actors.items()
        }
        started = reported = time.monotonic()
        while calls:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=1)[0]:
                _answer(call, calls.pop(call))
            if calls and time.monotonic() > reported + _REPORT_STARTUP_EVERY:
                reported = time.monotonic()
                waited, nodes = words.duration(reported - started), hostlists.abridge(calls.values())
                logger.warning("Waited %s for a worker on %s; Ray may be building its runtime_env.", waited, nodes)

    def _poll(self, node: str) -> None:
        self._polls[self._actors[node].poll.remote(_POLL_SECONDS, self._stop_at is not None)] = node

    def _follow(self) -> None:
        for node in self._actors.keys() - self._polls.values():
            self._poll(node)
        while self._polls and (self._stop_at is None or time.monotonic() < self._stop_at + _STOP_SECONDS):
            ray.wait(list(self._polls), timeout=_POLL_SECONDS)
            for call in ray.wait(list(self._polls), num_returns=len(self._polls), timeout=0)[0]:
                self._receive(call)
            self._tick()

    def _receive(self, call: Any) -> None:
        node = self._polls.pop(call)
        try:
            events, is_over = _answer(call, node)
        except ClusterError:
            del self._actors[node]
            if self._stop_at is None:
                raise
            return
        for key, kind, data in events:
            self._handle(key, kind, data)
        if self._stop_at is None and (self._failures or not self._awaited):
            self._stop_at = time.monotonic()
        if is_over:
            del self._actors[node]
        else:
            self._poll(node)

    def _handle(self, key: RankKey, kind: str, data: Any) -> None:
        if kind == "exit":
            status, ended_at, was_stopped = data
            self._result.statuses[key] = status
            # A service that fails while it is being wound down has done its work.
            if status and not was_stopped and self._awaited:
                self._failures.append((ended_at, key))
            self._awaited.discard(key)
        elif kind != "gone":
            self._sink(key, kind, data)
        elif key not in self._result.statuses and self._stop_at is None:
            raise ClusterError(f"the supervisor of {key[0]} rank {key[1]} on {self._ranks[key].node} was killed")

    def _wind_down(self) -> None:
        """On Ctrl-C or an error, ranks still get their SIGTERM and their last words."""
        if self._stop_at is None:
            self._stop_at = time.monotonic()
        self._follow()


def _answer(call: Any, node: str) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        raise ClusterError(f"could not run ranks on {node}: {error.cause}") from None
    except RayError as error:
        # Ray's message has the actor's ids between its first line and the reason.
        reason = " ".join(re.sub(r"(?m)^\t\w+: .*", "", str(error)).split())
        raise ClusterError(f"lost the ranks on {node}: {reason}") from None
