"""Binding a process to the CPUs and memory beside its GPU, within what its cgroup allows."""

import contextlib
import ctypes
import logging
import os
import platform
from collections.abc import Sequence
from pathlib import Path

_NODES = "/sys/devices/system/node"
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}
# Preferred, not bound: a rank that fills its node's memory spills over instead of being killed.
_MPOL_PREFERRED = 1

Near = tuple[int | None, str | None]  # a GPU's NUMA node and its CPUs, as far as they are known


def _numbers(text: str) -> set[int]:
    stretches = (part.partition("-") for part in text.strip().split(",") if part)
    return {number for first, _, last in stretches for number in range(int(first), int(last or first) + 1)}


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""


def _prefer_memory(node: int) -> bool:
    allowed = [
        line.partition(":")[2]
        for line in _read("/proc/self/status").splitlines()
        if line.startswith("Mems_allowed_list")
    ]
    if platform.machine() not in _SET_MEMPOLICY or (allowed and node not in _numbers(allowed[0])):
        return False
    mask = (ctypes.c_ulong * (node // 64 + 1))()
    mask[-1] = 1 << node % 64
    arguments = _SET_MEMPOLICY[platform.machine()], _MPOL_PREFERRED, mask, ctypes.c_ulong(64 * len(mask) + 1)
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def bind_thread(gpus: Sequence[Near]) -> tuple[set[int], str | None]:
    """Bind this thread, and so all that it starts. Return its CPUs, or none, and what could not be done."""
    near = [_numbers(cpus or _read(f"{_NODES}/node{node}/cpulist")) for node, cpus in gpus]
    if not near or not all(near):
        return set(), "not bound: the NUMA node of its GPU is unknown, or has no CPUs"
    cpus = set().union(*near) & os.sched_getaffinity(0)
    if not cpus:
        return set(), "not bound: none of the CPUs beside its GPU is allowed here"
    os.sched_setaffinity(0, cpus)
    nodes = {node for node, _ in gpus if node is not None} or {
        int(path.name[4:]) for path in Path(_NODES).glob("node[0-9]*") if cpus & _numbers(_read(f"{path}/cpulist"))
    }
    # With GPUs on several nodes, Linux's default of local memory is the best there is.
    if len(nodes) == 1 and not _prefer_memory(min(nodes)):
        return cpus, f"its CPUs are bound, but its memory is not: NUMA node {min(nodes)} is not allowed here"
    return cpus, None


def bind_process(who: str, gpus: Sequence[Near]) -> set[int]:
    """Bind every thread's CPUs, and this thread's memory. Return the CPUs, or none after a warning."""
    cpus, problem = bind_thread(gpus)
    if problem:
        logging.getLogger("gpumuster").warning("%s: %s", who, problem)
    for thread in Path("/proc/self/task").iterdir() if cpus else ():
        with contextlib.suppress(OSError):  # it has just ended
            os.sched_setaffinity(int(thread.name), cpus)
    return cpus
