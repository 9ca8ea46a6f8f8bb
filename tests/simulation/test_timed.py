import pytest

import gpumuster as gm
from gpumuster.simulation.timed import replay_timed
from gpumuster.simulation.traces import TimedJob

RACKS = [{"name": f"{rack}[1-4]", "gpus": 4, "topology": {"nvlink_domain": rack}} for rack in "ab"]


def run(jobs, policy, *, segment=1, nodes=RACKS):
    return replay_timed(gm.Cluster(nodes=nodes), [TimedJob(*job) for job in jobs], policy, segment=segment)


@pytest.mark.parametrize("policy", ["muster", "first-fit"])
def test_jobs_wait_in_line_and_the_figures_add_up(policy):
    assert run([(100, 60, 16), (110, 40, 32), (120, 0, 1), (130, 5, 64)], policy) == {
        "policy": policy,
        "jobs": 3,
        "gangs": 2,
        "too_large": 1,
        "wait": {"mean": 43.333, "p95": 80, "max": 80},
        "gang_wait": {"mean": 25, "p95": 50, "max": 50},
        "utilisation": 70,
        "utilisation_while_waiting": 72.222,
        "gangs_in_one_domain": 50,
    }


def test_first_fit_splits_a_gang_that_the_planner_keeps_in_one_domain():
    jobs = [(0, 9, 8), (1, 9, 16)]
    assert run(jobs, "first-fit", segment=2)["gangs_in_one_domain"] == 50
    assert run(jobs, "muster", segment=2)["gangs_in_one_domain"] == 100


def test_the_planner_keeps_a_domain_whole_for_a_later_gang():
    jobs = [(0, 1, 16), (0, 50, 1), (2, 50, 1), (3, 1, 16)]
    assert [run(jobs, policy, segment=4)["wait"]["max"] for policy in ("muster", "first-fit")] == [0, 47]


@pytest.mark.parametrize("policy", ["muster", "first-fit"])
def test_holders_and_unhealthy_gpus_stay_taken(policy):
    node = {"name": "n", "gpus": 4, "unhealthy": [0], "used": [{"by": "job-0", "gpu": {1: 0.5}}]}
    assert run([(0, 10, 2), (0, 10, 1), (0, 10, 2)], policy, nodes=[node])["wait"]["max"] == 20


def test_gangs_need_domains():
    with pytest.raises(gm.InputError, match="nvlink_domain"):
        run([(0, 1, 8)], "muster", nodes=[{"name": "n[1-4]", "gpus": 4}])
