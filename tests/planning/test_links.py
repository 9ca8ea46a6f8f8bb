import itertools
import random

import pytest

import gpumuster as gm

PAIR_SCORES = {"SYS": 10, "SOC": 10, "NODE": 20, "PHB": 30, "PXB": 40, "PIX": 50}


def score(rows, gpus):
    pairs = (rows[one].split()[other] for one, other in itertools.combinations(gpus, 2))
    return sum(PAIR_SCORES.get(link) or 100 * int(link[2:]) for link in pairs)


def check_best_linked(node):
    """go-gpuallocator returns one set of some split. No set scores more than the best of all sets."""
    rows = node["links"]
    for size in range(1, len(rows) + 1):
        best = max(score(rows, gpus) for gpus in itertools.combinations(range(len(rows)), size))
        for role in (gm.Role(ranks=size), gm.Role(ranks=1, gpu=size), gm.Role(ranks=size, gpu=0.5)):
            planned = gm.plan(role, gm.Cluster(nodes=[node]))
            assert score(rows, [gpu for rank in planned.ranks for gpu in rank.gpus]) == best, role


@pytest.mark.parametrize("seed", range(10))
def test_the_best_linked_gpus_of_a_node_are_chosen(seed):
    rng = random.Random(seed)
    pairs = {frozenset(pair): rng.choice([*PAIR_SCORES, "NV1", "NV2"]) for pair in itertools.combinations(range(7), 2)}
    rows = [" ".join(pairs.get(frozenset((one, other)), "X") for other in range(7)) for one in range(7)]
    check_best_linked({"name": "n", "gpus": 7, "links": rows})


LINKS = ["X NV1 NV1 NV4", "NV1 X NV2 NV1", "NV1 NV2 X NV1", "NV4 NV1 NV1 X"]


@pytest.mark.parametrize(
    ("node", "role", "gpus"),
    [
        ({}, {}, [0, 3]),
        ({"unhealthy": [3]}, {}, [1, 2]),
        ({"used": [{"by": "x", "gpu": {0: 0.5}}]}, {}, [1, 2]),
        ({}, {"consecutive": 2}, [1, 2]),
        ({"numa": [[0, 1, 2], [3]]}, {}, [1, 2]),
    ],
)
def test_links_never_outrank_rules_or_levels(node, role, gpus):
    planned = gm.plan(gm.Role(ranks=2, **role), gm.Cluster(nodes=[{"name": "n", "gpus": 4, "links": LINKS, **node}]))
    assert [rank.gpus[0] for rank in planned.ranks] == gpus
