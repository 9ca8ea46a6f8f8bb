"""`make demo`: one job that cannot start and one that runs, on a real Ray cluster of five nodes.

So that both meet the same cluster, this starts it with the private code behind `muster run --local`.
"""

import subprocess
import sys
from pathlib import Path

import gpumuster as gm
from gpumuster.runtime.loopback import keep_ray_on_loopback

HERE = Path(__file__).parent


def muster(*arguments, address):
    print(f"\n$ muster {' '.join(arguments)}", flush=True)
    return subprocess.run([sys.executable, "-m", "gpumuster", *arguments, "--address", address], cwd=HERE).returncode


def main():
    keep_ray_on_loopback()
    from gpumuster.runtime.local import LocalCluster

    print("Starting a Ray cluster on this machine, with logical GPUs, shaped like examples/cluster.yaml", flush=True)
    with LocalCluster(gm.load_cluster(HERE / "cluster.yaml")) as cluster:
        if muster("plan", "too-wide.yaml", address=cluster.address) != 1:
            return "too-wide.yaml should not have fitted"
        return muster("run", "job.yaml", address=cluster.address)


if __name__ == "__main__":
    sys.exit(main())
