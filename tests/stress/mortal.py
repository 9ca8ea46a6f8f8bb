"""A cluster whose nodes can be killed. A process joins one cluster only, so its users run as programs of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A dead raylet refuses connections at once, so the timeout can stay long enough for a loaded machine.
QUICK_DEATHS = {
    "RAY_health_check_period_ms": "200",
    "RAY_health_check_failure_threshold": "3",
    "RAY_health_check_timeout_ms": "30000",
}


def run_apart(module, *arguments):
    """Run a module of the tests as a program, and return what it prints."""
    done = subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def start(nodes):
    from gpumuster.runtime.loopback import keep_ray_on_loopback

    keep_ray_on_loopback()
    os.environ.update(QUICK_DEATHS)
    import gpumuster as gm
    from gpumuster.runtime.local import LocalCluster

    return LocalCluster(gm.Cluster(nodes=nodes))


def kill(cluster, name):
    """End a node without a word to the rest of Ray, as a power cut would."""
    cluster._ray.remove_node(cluster._nodes.pop(name), allow_graceful=False)
