"""The actor that starts one node's ranks and hands their output back."""

import contextlib
import json
import os
import selectors
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# Set for the launcher, so that Ray leaves CUDA_VISIBLE_DEVICES as the raylet had it.
KEEP_VISIBLE_DEVICES = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"

# A rank's key, then "out" or "err" with bytes (none at the end), "gone", or
# "exit" with its status, the time, and whether it had been asked to stop.
Event = tuple[Any, str, Any]


class Launcher:
    def __init__(self, supervisor_source: str) -> None:
        self._supervisor_source = supervisor_source
        self._pipes = selectors.DefaultSelector()
        self._lifelines: dict[Any, int] = {}
        self._started: set[Any] = set()

    def ready(self) -> None:
        """Answer once the worker and its runtime environment are up."""

    def start(self, ranks: list[dict[str, Any]]) -> None:
        """Start ranks, each given as `key`, `argv`, `env`, `bind` and `ordinals`, the GPUs that it is to see."""
        inherited = {name: value for name, value in os.environ.items() if name != KEEP_VISIBLE_DEVICES}
        # `python` should be the one that Ray runs in, also when its environment was never activated.
        path, scripts = inherited.get("PATH", os.defpath), str(Path(sys.executable).parent)
        inherited["PATH"] = path if scripts in path.split(os.pathsep) else scripts + os.pathsep + path
        # On AMD, Ray reads HIP's variable, which overrides CUDA's.
        variables = ["CUDA_VISIBLE_DEVICES", *({"HIP_VISIBLE_DEVICES"} & inherited.keys())]
        given = [device.strip() for device in inherited.get(variables[-1], "").split(",") if device.strip()]
        for rank in ranks:
            visible = ",".join(given[ordinal] if given else str(ordinal) for ordinal in rank["ordinals"])
            env = {"PYTHONUNBUFFERED": "1", **inherited, **rank["env"], **dict.fromkeys(variables, visible)}
            # A binding belongs to a thread and what it starts, so each rank gets a thread to spend.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._start, rank["key"], {"argv": rank["argv"], "env": env}, rank["bind"]).result()

    def _start(self, key: Any, spec: dict[str, Any], bind: Callable[[], tuple[Any, str | None]] | None) -> None:
        lifeline, self._lifelines[key] = os.pipe()
        theirs = {}
        for kind in ("out", "err", "report"):
            ours, theirs[kind] = os.pipe()
            self._pipes.register(ours, selectors.EVENT_READ, (key, kind))
        try:
            if bind and (problem := bind()[1]):
                os.write(theirs["err"], f"muster: {problem}\n".encode())
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", self._supervisor_source, str(lifeline), str(theirs["report"])],
                stdin=subprocess.DEVNULL,
                stdout=theirs["out"],
                stderr=theirs["err"],
                pass_fds=(lifeline, theirs["report"]),
                start_new_session=True,
                check=True,
            )
        finally:
            for descriptor in (lifeline, *theirs.values()):
                os.close(descriptor)
        with os.fdopen(self._lifelines[key], "wb", closefd=False) as pipe:
            pipe.write(json.dumps(spec).encode() + b"\n")

    def poll(self, seconds: float, stop: bool) -> tuple[list[Event], bool]:
        """Return what has happened, waiting a little for it, and whether all is over on this node."""
        events: list[Event] = []
        for pipe, _ in self._pipes.select(seconds) if self._pipes.get_map() else ():
            (key, kind), data = pipe.data, os.read(pipe.fd, 1 << 16)
            if not data:
                self._pipes.unregister(pipe.fd)
                os.close(pipe.fd)
            if kind != "report":
                events.append((key, kind, data))
                continue
            self._started.add(key)
            for report in map(json.loads, data.splitlines()):
                if "status" in report:
                    events.append((key, "exit", (report["status"], report["at"], key not in self._lifelines)))
            if not data:
                events.append((key, "gone", None))
        for key in self._started & set(self._lifelines) if stop else ():
            lifeline = self._lifelines.pop(key)
            with contextlib.suppress(BrokenPipeError):
                os.write(lifeline, b"\n")
            os.close(lifeline)
        return events, not self._pipes.get_map()
