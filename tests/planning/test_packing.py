"""The last tie-break, one term at a time."""

import pytest

import gpumuster as gm


def node(name, *holders, gpus=4, **fields):
    return {"name": name, "gpus": gpus, "used": [{"by": "x", **holder} for holder in holders], **fields}


def chosen(nodes, **role):
    """Return the nodes and GPUs taken, which must not depend on the order of the nodes."""
    answers = []
    for line in (nodes, nodes[::-1]):
        cluster = gm.Cluster(nodes=[{**entry, "topo_rank": rank} for rank, entry in enumerate(line)])
        ranks = gm.plan(gm.Role(**{"ranks": 1, **role}), cluster).ranks
        answers.append(sorted((rank.node, *rank.gpus) for rank in ranks))
    assert answers[0] == answers[1]
    return answers[0]


def test_a_share_fills_the_gap_that_it_fits_best():
    nodes = [node("idle"), node("loose", {"gpu": {1: 0.2}}), node("tight", {"gpu": {2: 0.7}})]
    assert chosen(nodes, gpu=0.3) == [("tight", 2)]


def test_inside_a_node_the_fullest_gpu_is_taken_whatever_its_numa_node():
    only = node("n", {"gpu": {0: 0.1, 1: 1, 3: 0.6}}, numa=[[0, 1], [2, 3]])
    assert chosen([only], gpu=0.3) == [("n", 3)]


@pytest.mark.parametrize(("common", "expected"), [(0.5, "b"), (0.1, "a")])
def test_a_gap_is_kept_for_the_shares_that_the_cluster_holds_many_of(common, expected):
    full = node("full[1-40]", *[{"gpu": {0: common}}] * round(1 / common), gpus=1)
    nodes = [node("a", {"gpu": {0: 0.5}}, gpus=1), node("b", {"gpu": {0: 0.1}}, gpus=1), full]
    assert chosen(nodes, gpu=0.4) == [(expected, 0)]


@pytest.mark.parametrize(("resource", "unit"), [("cpu", 1), ("memory", 2**30)])
def test_gpus_are_left_what_they_need_beside_them(resource, unit):
    usual = node("full[1-9]", {"gpu": {0: 1}, resource: 8 * unit}, gpus=1)
    nodes = [node("lean", **{resource: 24 * unit}), node("rich", **{resource: 96 * unit}), usual]
    assert chosen(nodes, **{resource: 24 * unit}) == [("rich", 0)]
    assert chosen(nodes, **{resource: unit}) == [("lean", 0)]


def test_a_rank_without_a_gpu_goes_where_the_gpus_are_taken():
    assert chosen([node("idle"), node("busy", {"gpu": {0: 1, 1: 1, 2: 1}})], gpu=0) == [("busy",)]


def test_the_model_that_is_running_out_is_spared():
    nodes = [node("rare", {"gpu": {0: 1}}, gpu_model="H100"), node("common[1-3]", gpu_model="T4")]
    assert chosen(nodes) == [("common1", 0)]


def test_a_node_stays_whole_where_jobs_take_whole_nodes():
    others = node("other[1-50]", cpu=0, gpu_model="T4"), node("more[1-45]", cpu=0, gpu_model="L4")

    def nodes(*holders):
        return [node("a", gpu_model="T4"), node("b", gpus=3, gpu_model="L4"), node("full[1-9]", *holders), *others]

    assert chosen(nodes({"gpu": dict.fromkeys(range(4), 1)})) == [("b", 0)]
    assert chosen(nodes(*({"gpu": {gpu: 1}} for gpu in range(4)))) == [("a", 0)]


def test_the_last_whole_node_is_kept_though_no_job_has_asked_for_one():
    def nodes(whole):
        return [node(whole, gpus=8, gpu_model="T4"), node("small", gpus=2, gpu_model="L4")]

    assert chosen(nodes("big1")) == [("small", 0)]
    assert chosen(nodes("big[1-9]")) == [("big1", 0)]


def test_the_tightest_node_finishes_a_gang():
    nodes = [node("a", gpus=8), node("b", gpus=6), node("c", gpus=2)]
    assert {name for name, _ in chosen(nodes, ranks=10)} == {"a", "c"}
