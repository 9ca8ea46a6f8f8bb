"""Needs ray[default]. It has a cluster of its own, so run it apart from the other tests."""

import socket
import sys
import textwrap

import pytest

import gpumuster as gm
from gpumuster.runtime.local import LocalCluster
from tests import live


@pytest.fixture(scope="module")
def submit():
    from ray.job_submission import JobSubmissionClient

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with LocalCluster(gm.Cluster(nodes=[{"name": "n[1-2]", "gpus": 2}]), dashboard_port=port):
        client = JobSubmissionClient(f"http://127.0.0.1:{port}")

        def run(entrypoint, folder):
            job = client.submit_job(entrypoint=entrypoint, runtime_env={"working_dir": str(folder)})
            live.eventually(lambda: client.get_job_status(job).is_terminal(), 200)
            assert client.get_job_status(job) == "SUCCEEDED", client.get_job_logs(job)
            return client.get_job_logs(job)

        yield run
        live.end_leftovers()


def test_a_ray_job_can_be_muster_run(submit, tmp_path):
    (tmp_path / "rank.py").write_text("import os; print('on {MUSTER_NODE}:{MUSTER_GPUS}'.format_map(os.environ))")
    logs = submit(f"{sys.executable} -m gpumuster run --ranks 4 -- {sys.executable} rank.py", tmp_path)
    assert all(f"on n{node}:{gpu}" in logs for node in (1, 2) for gpu in (0, 1))


def test_a_ray_job_can_place_and_ask_why(submit, tmp_path):
    live.holder("n1", 2, name="hog")
    live.actor(num_gpus=2, label_selector=live.on("n1"), name="victim")
    script = """
        import gpumuster as gm
        with gm.place(gm.Role(ranks=2, gpu=0.25)) as placement:
            print([(rank.node, rank.gpus) for rank in placement["main"]])
        print([(entry.name, entry.fixes[0].holders) for entry in gm.why()])
    """
    (tmp_path / "driver.py").write_text(textwrap.dedent(script))
    logs = submit(f"{sys.executable} driver.py", tmp_path)
    assert "[('n2', (0,)), ('n2', (1,))]" in logs and "[('victim', ('hog',))]" in logs
