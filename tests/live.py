"""Plain Ray code that plays other people's jobs, and helpers that ask Ray itself what is true."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

_leftovers = []


@ray.remote(num_cpus=0)
class Worker:
    def where(self):
        context = ray.get_runtime_context()
        return context.get_node_labels()["muster/name"], tuple(sorted(map(int, ray.get_gpu_ids())))

    def environ(self):
        return dict(os.environ)

    def call(self, function):
        return function()


@ray.remote(num_cpus=0)
def sleeping_task(marker):
    Path(marker).write_text(str(ray.get_gpu_ids()[0]))
    time.sleep(600)


def on(node):
    return {"muster/name": node}


def actor(**options):
    handle = Worker.options(**options).remote()
    _leftovers.append(lambda: ray.kill(handle))
    return handle


def holder(node, gpu, **options):
    """Return a started actor that has this much GPU on the node."""
    handle = actor(num_gpus=gpu, label_selector=on(node), **options)
    ray.get(handle.where.remote(), timeout=60)
    return handle


def task(node, gpu, marker):
    """Return the GPU of a task that is now running."""
    call = sleeping_task.options(num_gpus=gpu, label_selector=on(node)).remote(str(marker))
    _leftovers.append(lambda: ray.cancel(call, force=True))
    return int(eventually(lambda: marker.exists() and marker.read_text()))


def group(bundles, node=None, *, selector=None, **options):
    selector = on(node) if node else selector
    selectors = {"bundle_label_selector": [selector] * len(bundles)} if selector else {}
    handle = ray.util.placement_group(bundles, **selectors, **options)
    _leftovers.append(lambda: ray.util.remove_placement_group(handle))
    return handle


def ready_group(bundles, node=None, **options):
    handle = group(bundles, node, **options)
    assert handle.wait(30)
    return handle


def call(function, **options):
    """Start a task, which is cancelled when the test ends."""
    started = function.options(**options).remote()
    _leftovers.append(lambda: ray.cancel(started, force=True))
    return started


def driver(cluster, code, *arguments):
    """Return the process of another job, which runs this code and then lives until the test ends."""
    start = f"import sys, ray; ray.init({cluster.address!r}, log_to_driver=False, logging_level='ERROR')\n"
    script = f"{start}{textwrap.dedent(code)}\nsys.stdin.read()"
    process = subprocess.Popen(
        [sys.executable, "-u", "-c", script, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    _leftovers.append(lambda: (process.kill(), process.communicate()))
    return process


def muster(cluster, *arguments):
    command = [sys.executable, "-m", "gpumuster", *map(str, arguments), "--address", cluster.address]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)


@contextlib.contextmanager
def closed_port():
    """Yield an address that is ours, and where nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def inside(handle, index):
    return PlacementGroupSchedulingStrategy(handle, index)


def where_actors_land(ranks):
    actors = [Worker.options(**rank.options()).remote() for rank in ranks]
    return ray.get([each.where.remote() for each in actors], timeout=120)


def end_leftovers():
    while _leftovers:
        _leftovers.pop()()


def groups():
    return [entry for entry in ray.util.placement_group_table().values() if entry["state"] != "REMOVED"]


def gpus_taken():
    return round(ray.cluster_resources()["GPU"] - ray.available_resources().get("GPU", 0), 4)


def is_idle():
    return not groups() and gpus_taken() == 0 and ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=60):
    """Return the condition's first true value. The limit only keeps a failing test from hanging."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value
