import pytest

import gpumuster as gm
from gpumuster.runtime import topology


def ray_node(node_id="a" * 56, host="box", labels=None, **resources):
    return {
        "NodeID": node_id,
        "NodeManagerHostname": host,
        "Labels": labels or {},
        "Resources": {"GPU": 4, **resources},
    }


def describe(node, stated=None, visible=None):
    return topology.describe(node, "box", stated and gm.Node(name="box", **stated), visible)


def test_names_come_from_the_label_then_the_host_and_are_unique():
    nodes = [
        ray_node("1" * 56, labels={"muster/name": "n1"}),
        ray_node("2" * 56),
        ray_node("3" * 56),
        ray_node("4" * 56, "solo"),
    ]
    assert list(topology.node_names(nodes).values()) == ["n1", "box-22222222", "box-33333333", "solo"]


def test_the_domain_comes_from_the_first_source_that_knows():
    labels = {"muster/nvlink_domain": "ours", "ray.io/gpu-domain": "rays", "nvidia.com/gpu.clique": "clique"}
    found = [describe(ray_node(labels=labels), {"topology": {"nvlink_domain": "file"}}).topology["nvlink_domain"]]
    for key in [*labels, None]:
        found.append(describe(ray_node(labels=labels, nvlink_domain_nemo=1)).topology["nvlink_domain"])
        labels[key or "other"] = "unknown"
    assert found == ["file", "ours", "rays", "clique", "nemo"]


@pytest.mark.parametrize(
    "node",
    [
        ray_node(),
        ray_node(nvlink_domain_unknown=1),
        ray_node(**{"nvlink_domain_00000000-0000-0000-0000-000000000000": 1}),
        ray_node(labels={"nvidia.com/gpu.clique": "00000000-0000-0000-0000-000000000000.0"}),
        ray_node(nvlink_domain_a=1, nvlink_domain_b=1),
    ],
)
def test_a_placeholder_is_no_domain(node):
    assert describe(node).topology == {}


def test_levels_rank_and_model_come_from_labels_and_resources():
    node = describe(
        ray_node(labels={"muster/spine": "s1", "muster/name": "x", "ray.io/accelerator-type": "H100"}, topo_rank=7)
    )
    assert (node.topology, node.topo_rank, node.gpu_model) == ({"spine": "s1"}, 7, "H100")


@pytest.mark.parametrize(
    ("stated", "visible", "devices"),
    [
        (None, None, (0, 1, 2, 3)),
        (None, ["7", "5", "4", "6", "1"], (7, 5, 4, 6)),
        (None, ["GPU-a", "GPU-b", "GPU-c", "GPU-d"], (0, 1, 2, 3)),
        ({"gpus": 8, "devices": [4, 5, 6, 7]}, ["GPU-a", "GPU-b", "GPU-c", "GPU-d"], (4, 5, 6, 7)),
        ({"gpus": 8}, ["4", "5", "6", "7"], (4, 5, 6, 7)),
    ],
)
def test_devices_are_those_that_the_raylet_was_given(stated, visible, devices):
    assert describe(ray_node(), stated, visible).devices == devices


def test_mixed_sources_and_a_file_that_does_not_match_are_warned_of():
    nodes = {"1": ray_node("1", labels={"ray.io/gpu-domain": "a"}), "2": ray_node("2", nvlink_domain_a=1)}
    names = {"1": "n1", "2": "n2"}
    no_match, mixed = topology.doubts(nodes, names, {"1": None, "2": None}, {})
    assert "names none of the cluster's nodes, which are n[1-2]" in no_match
    assert "nvlink_domain_* resources for n2; the label ray.io/gpu-domain for n1" in mixed
    stated = gm.Node(name="n1", gpus=8, nvlink=[[0, 1]])
    (count,) = topology.doubts({"1": nodes["1"]}, names, {"1": stated}, {"1": None})
    assert "disagree on the number of GPUs on n1" in count
    assert topology.describe(nodes["1"], "n1", stated, None).nvlink == ()
