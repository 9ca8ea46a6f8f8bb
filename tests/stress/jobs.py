"""The gangs that the stress runs ask for, and the judge of what they get, which shares no code with the planner."""

import contextlib
import logging

from tests.planning import oracle


def node(name):
    """Every node is alike, and is in the NVLink domain of its first letter."""
    return {
        "name": name,
        "gpus": 4,
        "numa": [[0, 1], [2, 3]],
        "nvlink": [[0, 3], [1, 2]],
        "labels": {"muster/numa": "0-1_2-3", "muster/nvlink": "0.3_1-2"},
        "topology": {"nvlink_domain": name[0]},
    }


def random_job(rng, name):
    """Return a job that fits on three idle nodes, two of them in one domain, and a layout for it."""
    share, ranks = rng.choice([0.2, 0.25, 0.4, 0.6]), rng.randint(1, 6)
    one_role = [
        {"ranks": ranks},
        {"ranks": ranks, "gpu": share},
        {"ranks": rng.choice([2, 4]), "gpu": share, "consecutive": 2},
        {"ranks": 2, "gpu": rng.choice([share, 1]), "together": {"numa": 2}},
        {"ranks": 4, "gpu": rng.choice([share, 1]), "ranks_per_node": 2, "segment": 2},
        {"ranks": 4, "gpu": share, "ranks_per_node": 2, "spares": 1},
    ]
    colocated = {"a": {"ranks": ranks, "gpu": share}, "b": {"ranks": ranks, "gpu": 0.3, "colocate": "a"}}
    only_single = [
        {"a": {"ranks": 2, "gpu": 2, "together": {"nvlink": 1}}},
        {"a": {"ranks": ranks, "gpu": share, "stack": True}},
    ]
    # Rarer, since planning them takes longer than all the rest of a run.
    unequal = [
        {**colocated, "b": {**colocated["b"], "ranks": rng.randint(1, 4)}},
        {"a": {"ranks": 2}, "b": {"ranks": 3, "gpu": share}, "c": {"ranks": 1, "gpu": 0}},
    ]
    roles = rng.choice(
        unequal if rng.random() < 0.04 else [*({"a": role} for role in one_role), colocated, *only_single]
    )
    layout = "single" if roles in only_single else rng.choice(["single", "per_node"])
    return {"name": name, "roles": roles, "exclusive": rng.random() < 0.1}, layout


def judge(job, layout, placement, told):
    """`told` has, for each rank, the node and GPUs that Ray gives to what runs in the rank's bundle."""
    assert told == {rank: (rank.node, rank.gpus) for rank in ranks_of(placement)}, (job, told)
    nodes = {name: node(name) for name, _ in told.values()}
    placed = {role: [(nodes[told[rank][0]], told[rank][1]) for rank in ranks] for role, ranks in placement.items()}
    assert oracle.is_valid(job, placed), (job, told)
    if layout == "per_node":
        for ranks in placement.values():
            for rank in ranks:
                neighbours = [other for other in ranks if other.placement_group == rank.placement_group]
                assert neighbours == [other for other in ranks if other.node == rank.node], job
                assert neighbours[rank.bundle_index] is rank, job


def ranks_of(placement):
    return [rank for ranks in placement.values() for rank in ranks]


@contextlib.contextmanager
def counting_races(tally):
    """Count lost races, and keep the log of waits from the terminal."""

    def count(record):
        tally["races lost"] += "lost a race" in record.msg
        tally["placements with padded shares"] += "0.5001" in record.msg
        return False

    logger = logging.getLogger("gpumuster")
    logger.setLevel(logging.INFO)
    logger.addFilter(count)
    try:
        yield
    finally:
        logger.removeFilter(count)
        logger.setLevel(logging.NOTSET)
