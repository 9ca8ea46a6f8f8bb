import json
import random

import pytest

import gpumuster as gm
from gpumuster.model import hostlists
from tests.planning.cases import random_cluster


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"name": "n2"}, "name: there is already a node named 'n2'"),
        ({"name": "n[1-999999999]"}, "name: 'n[1-999999999]' takes the number of nodes past the limit of 250,000"),
        ({"name": "a[1-999]b[1-999]"}, "name: 'a[1-999]b[1-999]' takes the number"),
        ({"gpu": 2}, "gpu: unknown field; did you mean 'gpus'?"),
        ({"gpus": 1000}, "gpus: 1,000 is past the limit of 256"),
        ({"unhealthy": [2]}, "unhealthy: there is no GPU 2: the node has GPUs 0-1"),
        ({"devices": [0, 0]}, "devices: GPU 0 appears twice"),
        ({"devices": [7]}, "devices: there is no GPU 7"),
        ({"nvlink": [[0, 1], [1]]}, "nvlink: GPU 1 appears twice"),
        ({"links": ["X NV2", "NV2 Y"]}, "links[1]: expected 2 links"),
        ({"links": ["X"]}, "links: has 1 rows, and so none for GPU 1"),
        ({"numa": [0, 1]}, "numa[0]: expected a list"),
        ({"topology": {"node": "x"}}, "topology.node: is a level that comes from the node's own fields"),
        ({"used": [{"gpu": {0: 1}}]}, "used[0].by: is required"),
        ({"used": [{"by": "a", "gpu": 1}]}, "used[0].gpu: expected a mapping"),
        ({"used": [{"by": "a", "gpu": {0: 0.5, "0": 0.2}}]}, "used[0].gpu.0: appears twice"),
        ({"used": [{"by": "a", "gpu": {5: 1}}]}, "used: there is no GPU 5"),
        ({"used": [{"by": "a", "gpu": {0: 0.6}}, {"by": "b", "gpu": {0: 0.6}}]}, "used: the holders have 1.2 of GPU 0"),
        (
            {"cpu": 2, "used": [{"by": "a", "cpu": 3}]},
            "used: the holders have 3 CPU, above the node's capacity of 2 CPU",
        ),
        ({"used": [{"by": "a", "resources": {"ssd": 1}}]}, "used: the holders have 1 ssd"),
    ],
)
def test_a_bad_node_is_refused_with_its_field_and_cause(node, message):
    with pytest.raises(gm.InputError) as error:
        gm.Cluster(nodes=[{"name": "n[1-3]"}, {"name": "x", "gpus": 2, **node}])
    assert str(error.value).startswith(f"nodes[1].{message}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"levels": ["spien"]}, "levels: no node has a value for 'spien'; did you mean 'spine'?"),
        ({"levels": ["node"]}, "levels[0]: 'node' is always a level"),
        ({"levels": ["spine", "spine"]}, "levels: 'spine' appears twice"),
        ({"scalable": [{"name": "a"}]}, "scalable[0].count: is required"),
        ({"scalable": [{"name": "a", "count": 1, "used": [{"by": "x"}]}]}, "scalable[0].used: nothing can be in use"),
    ],
)
def test_a_clusters_own_fields_are_checked(fields, message):
    with pytest.raises(gm.InputError) as error:
        gm.Cluster(nodes=[{"name": "n", "topology": {"spine": "s"}}], **fields)
    assert str(error.value).startswith(message)


@pytest.mark.parametrize("value", ["", None, "unknown", "Unknown", "N/A", "00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_is_no_value(value):
    assert gm.Node(name="n", topology={"nvlink_domain": value, "rack": 0}).topology == {"rack": "0"}


@pytest.mark.parametrize(
    ("hostlist", "names"),
    [
        ("n[08-10]", ["n08", "n09", "n10"]),
        ("n[9-10,12]-ib, head", ["n9-ib", "n10-ib", "n12-ib", "head"]),
        ("r[1-2]n[1-2]", ["r1n1", "r1n2", "r2n1", "r2n2"]),
        ("[bold]n1[/bold]", ["[bold]n1[/bold]"]),
    ],
)
def test_host_lists(hostlist, names):
    assert hostlists.expand(hostlist) == names


@pytest.mark.parametrize("hostlist", ["n[1-", "n[]", "n[a-c]", "n[1-2-3]", "n[1,]", "n[", ","])
def test_a_broken_host_list_is_not_taken_for_a_name(hostlist):
    with pytest.raises(gm.InputError):
        hostlists.expand(hostlist)


def test_names_are_abridged():
    assert hostlists.abridge(["n08", "n09", "n10", "head", "n7"]) == "n[08-10], head, n7"
    assert hostlists.abridge([f"n{number}" for number in range(0, 20, 2)], most=2) == "n0, n2 and 8 more nodes"


def test_a_cluster_reads_back_from_its_own_document():
    for seed in range(200):
        cluster = gm.Cluster(**random_cluster(random.Random(seed)))
        assert gm.Cluster(**json.loads(json.dumps(cluster.to_dict()))) == cluster, seed
    odd = gm.Cluster(nodes=[{"name": "n", "gpus": 2, "devices": [], "cpu": 0, "memory": 0, "topo_rank": 0}])
    assert gm.Cluster(**odd.to_dict()) == odd
