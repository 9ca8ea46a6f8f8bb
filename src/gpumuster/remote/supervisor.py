"""Runs one rank, and ends it and all of its descendants when it exits or the launcher goes away.

It runs as `python -c SOURCE LIFELINE REPORT`, with two pipes. On the lifeline come one line of JSON, the
rank, and later perhaps a byte that asks for a stop. On the report goes one line of JSON, how the rank
ended; the pipe closes once nothing of the rank is left. The rank's folder is removed after the stop, so that
its dumps can be fetched until then.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
# Seconds from SIGTERM to SIGKILL. A launcher that vanished has lost the GPUs already, so there is less.
_GRACE_ON_REQUEST = 5.0
_GRACE_OTHERWISE = 0.5


def main() -> None:
    # `select` takes only low descriptors, and a busy launcher's may be high.
    lifeline, report = os.dup(int(sys.argv[1])), int(sys.argv[2])
    # An exiting Ray worker kills its direct children, which must not include the one who cleans up.
    if os.fork():
        os._exit(0)
    if sys.platform == "linux":
        # Orphans then come to us rather than to init, so even a daemon stays a descendant.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeup = _listen_for_signals()
    line = b""
    while not line.endswith(b"\n"):
        chunk = os.read(lifeline, 1 << 16)
        if not chunk:
            return
        line += chunk
    # A request to stop cannot be in this line: it is sent only after the answer below.
    spec = json.loads(line)
    try:
        _run(spec, lifeline, report, wakeup)
    finally:
        if spec["folder"]:
            for descriptor in (1, 2):
                os.close(descriptor)
            if not select.select([lifeline], [], [], 0)[0]:
                os.close(report)
                select.select([lifeline], [], [])
            shutil.rmtree(spec["folder"], ignore_errors=True)


def _run(spec: dict[str, Any], lifeline: int, report: int, wakeup: int) -> None:
    try:
        rank = subprocess.Popen(spec["argv"], env=spec["env"], start_new_session=True)
    except OSError as error:
        print(f"cannot start {spec['argv'][0]!r}: {error.strerror}", file=sys.stderr, flush=True)
        _say(report, status=127 if isinstance(error, FileNotFoundError) else 126)
        return
    _say(report, pid=rank.pid)
    _supervise(rank.pid, lifeline, report, wakeup)


def _listen_for_signals() -> int:
    """Return a pipe that gets a byte for each signal. The rank also inherits a clean slate from this."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    wakeup, bell = os.pipe()
    os.set_blocking(bell, False)
    signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return wakeup


def _say(report: int, **facts: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(report, json.dumps({**facts, "at": time.time()}).encode() + b"\n")


def _supervise(rank: int, lifeline: int, report: int, wakeup: int) -> None:
    running = True

    def reap() -> bool:
        """Return whether any child is left."""
        nonlocal running
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == rank:
                    running, code = False, os.waitstatus_to_exitcode(ended[1])
                    _say(report, status=code if code >= 0 else 128 - code)
        except ChildProcessError:
            return False
        return True

    grace = _GRACE_OTHERWISE
    while reap() and running:
        ready = select.select([lifeline, wakeup], [], [])[0]
        if lifeline in ready:
            grace = _GRACE_ON_REQUEST if os.read(lifeline, 1) else grace
            break
        if set(os.read(wakeup, 256)) != {signal.SIGCHLD}:
            break
    _signal_all(rank, signal.SIGTERM)
    deadline = time.monotonic() + grace
    while reap():
        if time.monotonic() > deadline:
            _signal_all(rank, signal.SIGKILL)
        time.sleep(0.02)


def _signal_all(rank: int, number: int) -> None:
    # Without /proc, the rank's process group is all that can be found.
    for pid in _descendants() if sys.platform == "linux" else [-rank]:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for entry in os.scandir("/proc"):
        if entry.name.isdigit():
            with contextlib.suppress(OSError, IndexError), open(f"{entry.path}/stat", "rb") as stat:  # noqa: PTH123
                parent = int(stat.read().rpartition(b")")[2].split()[1])
                children.setdefault(parent, []).append(int(entry.name))
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


if __name__ == "__main__":
    main()
