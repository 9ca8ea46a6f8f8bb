"""`--local`, in processes that have none of the test suite's own Ray settings."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import live
from tests.cli.test_run import EXAMPLES, MUSTER, environments, muster


@pytest.fixture
def env(tmp_path):
    (tmp_path / "home").mkdir()
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return {**plain, "HOME": str(tmp_path / "home")}


@pytest.mark.slow
def test_the_demo_refuses_one_job_and_runs_another(env):
    done = subprocess.run([sys.executable, EXAMPLES / "demo.py"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "unknown_topology: " in done.stdout and "Held by embedder" in done.stdout
    assert "b2  rack-b  0:(embedder 0.6)" in done.stderr
    assert done.stdout.count("met 4 ranks") == done.stdout.count("add up to 6") == 8
    assert list(Path(env["HOME"]).iterdir()) == []


@pytest.mark.slow
def test_an_unmodified_torch_script_runs_across_two_nodes(env):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("torch is not installed")
    command = "run --ranks 4 --local two-nodes.yaml -- python allreduce.py"
    done = muster(*command.split(), cwd=EXAMPLES, env=env)
    assert done.returncode == 0, done.stderr
    assert "4 GPUs of 2 nodes" in done.stderr
    assert {f"[main {rank}] rank {rank} of 4: the sum is 10" for rank in range(4)} <= set(done.stdout.splitlines())


def test_the_cluster_is_shaped_like_the_file_stays_on_loopback_and_dies_with_muster(env, tmp_path):
    node = {"name": "odd one", "gpus": 8, "devices": [6, 5, 3, 7], "unhealthy": [6], "gpu_memory": "80GiB", "cpu": 8}
    node["used"] = [{"by": "notebook", "gpu": {"3": 0.9}, "cpu": 2}, {"by": "notebook", "gpu": {"3": 0.05}}]
    (tmp_path / "cluster.json").write_text(json.dumps({"nodes": [node]}))
    script = "import json, os, time; print(json.dumps(dict(os.environ))); time.sleep(600)"
    command = [
        *MUSTER,
        "run",
        "--ranks",
        "2",
        "--gpu-memory",
        "20GiB",
        "--local",
        "cluster.json",
        "--",
        "python",
        "-c",
        script,
    ]
    with subprocess.Popen(
        command, cwd=tmp_path, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as driver:
        try:
            seen = environments(driver.stdout.readline() + driver.stdout.readline())["main 1"]
            started = processes_with(f"RAY_TMPDIR={seen['RAY_TMPDIR']}") | descendants(driver.pid)
            addresses = {address for pid in started for address in addresses_of(pid)}
        finally:
            driver.kill()
        assert "3:(notebook 0.95)" in driver.stderr.read()
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["LOCAL_RANK"], seen["MUSTER_GPUS"]) == ("5,7", "1", "7")
    assert seen["HOME"] == env["HOME"]
    assert addresses and addresses <= {"0100007F", "0000000000000000FFFF00000100007F"}
    assert len(started) > 5
    live.eventually(lambda: not any(map(live.is_running, started)))
    assert not Path(seen["RAY_TMPDIR"]).exists()


def read(path):
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return ""


def processes_with(setting):
    return {int(path.parent.name) for path in Path("/proc").glob("[0-9]*/environ") if setting in read(path).split("\0")}


def descendants(pid):
    children = {int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in read(path).split()}
    return children.union(*map(descendants, children))


def addresses_of(pid):
    """Yield the local address, in the kernel's hex, of each TCP socket that the process has."""
    inodes = {os.path.realpath(link).rpartition("[")[2].rstrip("]") for link in Path(f"/proc/{pid}/fd").glob("*")}
    for table in ("tcp", "tcp6"):
        for fields in map(str.split, read(Path(f"/proc/{pid}/net/{table}")).splitlines()[1:]):
            if fields[9] in inodes:
                yield fields[1].partition(":")[0]
