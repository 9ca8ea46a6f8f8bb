"""How long planning takes on 100,800 GPUs, and how long `muster plan` takes on a small file.

The cluster is 1,400 racks of 18 nodes of 4 GPUs. One node in 23 is partly used, each by a holder of its own.
One refusal is also measured with nine nodes in ten taken, since a `release` fix then has the most to choose from.
The peer is `json.loads` of that cluster written node by node, with no padding: no spaces, and no field but
name, GPU count, rack and use. It is timed with no cluster in memory, which is when it is quickest.

Every plan is the first on a cluster that `load_cluster` has just read. Times are CPU seconds, the median of
`--repeats` runs, with the garbage collector on and modules already imported. Memory is tracemalloc's peak during the
plan. `muster plan` is wall time for the whole process, with bytecode cached as it is after an install.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import gpumuster as gm

RACKS = 1400
EXAMPLES = Path(__file__).parent.parent / "examples"
SCALABLE = [{"name": "new", "count": 2000, "gpus": 4}]


def segments(ranks, nodes, **more):
    return {"ranks": ranks, "ranks_per_node": 4, "segment": nodes, **more}


def colocated(train, rollout):
    return {"train": {**train, "gpu": 0.6}, "rollout": {**rollout, "gpu": 0.3, "colocate": "train"}}


# What is asked, the verdict that it must get, and the roles. A `scaling` one has SCALABLE too.
OTHER_GANGS = [
    ("two colocated roles", "fits", colocated(segments(16384, 16), {"ranks": 16384, "consecutive": 2})),
    ("two colocated roles of unequal size", "fits", colocated(segments(8192, 16), {"ranks": 16384})),
    ("two disaggregated roles", "fits", {"train": segments(8192, 16), "rollout": segments(8192, 2)}),
    (
        "two disaggregated roles, one loose",
        "fits",
        {"train": segments(16384, 16), "rollout": {"ranks": 4096, "gpu": 2}},
    ),
    ("one role, shortage", "never", {"train": {"ranks": 131072}}),
    ("one role, shortage", "busy", {"train": {"ranks": 100400}}),
    ("one role, shortage", "scaling", {"train": {"ranks": 102400, "ranks_per_node": 4}}),
    ("one role, fragments", "busy", {"train": {"ranks": 24576, "gpu": 4}}),
    ("one role, topology", "never", {"train": segments(16384, 32)}),
    ("one role, topology", "busy", {"train": segments(36864, 18)}),
    ("one role, GPU model", "never", {"train": segments(16384, 16, gpu_model="b300")}),
    ("two colocated roles, topology", "never", colocated(segments(16384, 32), {"ranks": 16384})),
    ("two roles, shortage", "never", {"train": segments(65536, 16), "rollout": {"ranks": 65536}}),
    ("two roles, shortage", "scaling", {"train": segments(65536, 16), "rollout": {"ranks": 36864}}),
    ("two roles, fragments", "busy", {"train": segments(65536, 16), "rollout": {"ranks": 8192, "gpu": 4}}),
    ("two roles, topology", "never", {"train": segments(49152, 16), "rollout": segments(49152, 16)}),
    ("two roles, topology", "busy", {"train": segments(65536, 16), "rollout": segments(26112, 6)}),
]


def cluster_text(racks, *, is_crowded=False, **more):
    nodes = []
    for number in range(racks * 18):
        rack = f"r{number // 18}"
        nodes.append({"name": f"{rack}-n{number % 18}", "gpus": 4, "topology": {"nvlink_domain": rack}})
        if is_crowded and number % 10:
            nodes[-1]["used"] = [{"by": f"job{number // 10}", "gpu": dict.fromkeys(range(4), 1)}]
        elif number % 23 == 0:
            nodes[-1]["used"] = [{"by": f"job{number}", "gpu": {number % 4: (0.25, 0.5, 1)[number % 3]}}]
    return json.dumps({"nodes": nodes, **more}, separators=(",", ":"))


def timed(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def parse_seconds(text):
    gc.collect()
    return timed(json.loads, text)[0]


def load_and_plan_seconds(roles, file, verdict):
    gc.collect()
    loading, cluster = timed(gm.load_cluster, file)
    planning, plan = timed(gm.plan, gm.Gang(roles=roles), cluster)
    if plan.verdict != verdict or not (plan.ranks or (plan.causes and plan.fixes)):
        sys.exit(f"expected {verdict} with its evidence for {roles}, and got {plan.verdict}")
    return loading, planning


def peak_megabytes(roles, file):
    gang, cluster = gm.Gang(roles=roles), gm.load_cluster(file)
    tracemalloc.start()
    gm.plan(gang, cluster)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def process_seconds(folder):
    """Return the times of `muster plan` and of a bare Python, and the heavy modules that the first imports."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    plan = ["-m", "gpumuster", "plan", EXAMPLES / "job.yaml", "--cluster", EXAMPLES / "cluster.yaml"]

    def run(*arguments):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)
        return time.perf_counter() - start, done.stderr

    imported = {line.rpartition("|")[2].strip() for line in run("-X", "importtime", *plan)[1].splitlines()}
    muster, python = medians(21, lambda: (run(*plan)[0], run("-c", "pass")[0]))
    return muster, python, sorted(imported & {"ray", "highspy", "numpy"})


def medians(repeats, measure):
    return [statistics.median(column) for column in zip(*(measure() for _ in range(repeats)), strict=True)]


def rows(folder, repeats):
    """Yield a measure, its figure, the peer, the peer's figure, their unit, and the most that the ratio may be."""
    large, small, growing, crowded = (folder / f"{name}.json" for name in ("large", "small", "growing", "crowded"))
    text = cluster_text(RACKS)
    large.write_text(text)
    small.write_text(cluster_text(RACKS // 10))
    growing.write_text(cluster_text(RACKS, scalable=SCALABLE))
    crowded.write_text(cluster_text(RACKS, is_crowded=True))
    # 26 segments are the nearest to a tenth of 256.
    gang, tenth = {"train": segments(16384, 16)}, {"train": segments(1664, 16)}
    parse, load, plan, _, small_plan = medians(
        2 * repeats + 1,
        lambda: (
            parse_seconds(text),
            *load_and_plan_seconds(gang, large, "fits"),
            *load_and_plan_seconds(tenth, small, "fits"),
        ),
    )
    peer = f"`json.loads` of the cluster ({len(text) / 1e6:.1f} MB)"
    yield "`gm.plan`: 16,384 ranks in segments of 16 nodes", plan, peer, parse, "s", 8
    yield "`gm.load_cluster`, which checks every field", load, peer, parse, "s", None
    yield "that plan, time", plan, "a tenth of the size", small_plan, "s", 12
    yield (
        "that plan, memory",
        peak_megabytes(gang, large),
        "a tenth of the size",
        peak_megabytes(tenth, small),
        "MB",
        12,
    )
    for what, verdict, roles in OTHER_GANGS:
        file = growing if verdict == "scaling" else large
        seconds = statistics.median(load_and_plan_seconds(roles, file, verdict)[1] for _ in range(repeats))
        yield f"{what}: `{verdict}`", seconds, "that plan", plan, "s", 5
    seconds = statistics.median(load_and_plan_seconds(gang, crowded, "busy")[1] for _ in range(repeats))
    yield "the first gang, with 9 nodes in 10 taken by 2,520 holders: `busy`", seconds, "that plan", plan, "s", 5
    muster, python, heavy = process_seconds(folder)
    if heavy:
        sys.exit(f"`muster plan` imports {', '.join(heavy)}")
    yield "`muster plan` on a small file, without Ray, solver or numpy", muster, "`python -c pass`", python, "s", 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs of each gang; the first gets twice as many, and one"
    )
    repeats, missed = parser.parse_args().repeats, []
    print("| Measure | Figure | Peer | Peer's figure | Ratio | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for what, figure, peer, base, unit, most in rows(Path(folder), repeats):
            target = f"at most {most} x" if most else "none"
            if most and figure > most * base:
                missed.append(what)
                target += ", **missed**"
            print(f"| {what} | {figure:.3g} {unit} | {peer} | {base:.3g} {unit} | {figure / base:.1f} x | {target} |")
            sys.stdout.flush()
    print(f"\nMissed: {'; '.join(missed)}." if missed else "\nEvery target is met.")


if __name__ == "__main__":
    main()
