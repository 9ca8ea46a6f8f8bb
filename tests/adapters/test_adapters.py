"""Actors are made as each framework makes them. `frameworks/` runs the frameworks' own classes instead."""

import sys
from types import SimpleNamespace

import pytest
import ray

import gpumuster as gm
from gpumuster.adapters import nemo_rl, openrlhf, skyrl, slime, verl, vllm
from tests import live
from tests.adapters.common import RACK, leave_a_gap, slime_args, where


def in_bundle(group, index, gpu, cpu=None):
    return live.actor(num_gpus=gpu, num_cpus=gpu if cpu is None else cpu, scheduling_strategy=live.inside(group, index))


def nodes_of(group):
    names = {node["NodeID"]: node["Labels"]["muster/name"] for node in ray.nodes()}
    homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return [names[homes[index]] for index in range(len(homes))]


def test_slimes_engine_gets_gpus_that_follow_one_another():
    leave_a_gap()
    groups = slime.create_placement_groups(slime_args(actor_num_gpus_per_node=1), rules={"nodes": "wide"}, timeout=60)
    (group, bundles, gpus), (same_group, engine_bundles, engine_gpus) = groups["actor"], groups["rollout"]
    assert (gpus, engine_gpus, groups["critic"]) == ([0, 2, 3], [2, 3], None) and same_group is group
    assert group.bundle_specs == [{"GPU": 1, "CPU": 1}] * 3
    trainer, engine = in_bundle(group, bundles[0], 0.4), in_bundle(group, engine_bundles[0], 0.2)
    assert where([trainer, engine]) == [("wide", (0,)), ("wide", (2,))]


@pytest.mark.parametrize(
    ("changes", "actor", "rollout"),
    [
        ({"colocate": True, "use_critic": True}, "aa", "aa"),
        ({"colocate": True, "rollout_num_gpus": 4}, "aabb", "aabb"),
        ({"colocate": True, "rollout_num_gpus": 0}, "aa", "aa"),
        ({"debug_train_only": True, "rollout_num_gpus": None}, "aa", "aa"),
        ({"debug_rollout_only": True, "rollout_num_gpus": 4, "rollout_num_gpus_per_engine": 4}, "aabb", "aabb"),
        ({"rollout_external": True, "rollout_num_gpus": None}, "aa", ""),
        ({"rollout_num_gpus": 3, "rollout_num_gpus_per_engine": 1}, "aabbc", "bbc"),
    ],
    ids=str,
)
def test_slimes_modes(changes, actor, rollout):
    """Each letter stands for a node."""
    groups = slime.create_placement_groups(slime_args(**changes), rules={"exclude_nodes": "wide"}, timeout=60)
    nodes = nodes_of(groups["actor"][0])
    letters = dict(zip(dict.fromkeys(nodes[index] for index in groups["actor"][1]), "abc", strict=False))
    spelt = ["".join(letters[nodes[index]] for index in groups[role][1]) for role in ("actor", "rollout")]
    assert spelt == [actor, rollout] and len(nodes) == len(actor)
    assert groups["critic"] == (groups["actor"] if "use_critic" in changes else None)


def test_slime_with_no_gpu_of_its_own():
    groups = slime.create_placement_groups(slime_args(actor_num_nodes=0, rollout_external=True))
    assert groups == {"actor": (None, [], []), "rollout": (None, [], []), "critic": None}


@pytest.fixture
def verl_base(monkeypatch):
    """The local nodes share one address, so this sort by address is one that always upsets the order."""
    base = SimpleNamespace(RayResourcePool=SimpleNamespace, sort_placement_group_by_node_ip=lambda pgs: pgs[::-1])
    monkeypatch.setitem(sys.modules, "verl.single_controller.ray.base", base)
    return base


def verl_manager(**pools):
    return SimpleNamespace(resource_pool_spec=pools, max_colocate_count=3, resource_pool_dict={})


def test_verl_gets_a_group_for_each_node_in_an_order_that_survives_its_sort(verl_base):
    manager = verl_manager(global_pool=[2, 2], reward_pool=[1])
    verl.create_resource_pool(manager, rules={"segment": 2}, timeout=60)
    main, reward = (pool.pgs for pool in manager.resource_pool_dict.values())
    assert [group.bundle_specs for group in main + reward] == [[{"GPU": 1, "CPU": 3}] * size for size in (2, 2, 1)]
    in_order = verl_base.sort_placement_group_by_node_ip(main)
    assert where([in_bundle(group, local, 1 / 3, cpu=1) for group in in_order for local in (0, 1)]) == RACK
    foreign = [SimpleNamespace(id=number) for number in (1, 2)]
    assert verl_base.sort_placement_group_by_node_ip(foreign) == foreign[::-1]


def test_verls_pools_are_placed_together_or_not_at_all(verl_base):
    manager = verl_manager(global_pool=[4], reward_pool=[4])
    with pytest.raises(gm.PlacementError) as error:
        verl.create_resource_pool(manager, fail_if_never=True)
    assert error.value.plan.verdict == "never" and not manager.resource_pool_dict and not live.groups()
    with pytest.raises(gm.InputError, match=r"global_pool: expected the same number of GPUs on every node"):
        verl.create_resource_pool(verl_manager(global_pool=[4, 2]))


def nemo_cluster(**changes):
    class Base(SimpleNamespace):
        def _create_placement_groups_internal(self, strategy, use_unified_pg=False):
            return "NeMo RL's own"

    settings = {"name": "policy", "use_gpus": True, "_bundle_ct_per_node_list": [2, 0, 2], "segment_size": 2}
    settings |= {"max_colocated_worker_groups": 2, "node_resource_constraints": [{"nvlink_domain_x": 0.001}] * 3}
    return nemo_rl.virtual_cluster(Base, timeout=60)(**{**settings, **changes})


def test_nemo_rl_gets_a_group_for_each_node():
    groups = nemo_cluster()._create_placement_groups_internal("SPREAD", False)
    assert [group.bundle_specs for group in groups] == [[{"GPU": 1, "CPU": 2}] * 2] * 2
    assert [nodes_of(group) for group in groups] == [["rack1"] * 2, ["rack2"] * 2]


def test_nemo_rl_gets_one_group_and_its_order_in_a_cluster_that_workers_can_unpickle():
    virtual = nemo_cluster()
    (group,) = virtual._create_placement_groups_internal("PACK", True)
    actors = [in_bundle(group, index, 0.5, cpu=1) for index in virtual._get_sorted_bundle_indices()]
    assert where(actors) == RACK
    assert ray.get(actors[0].call.remote(lambda: virtual._get_sorted_bundle_indices())) == [0, 1, 2, 3]


def test_nemo_rls_other_clusters():
    assert nemo_cluster(use_gpus=False)._create_placement_groups_internal("PACK") == "NeMo RL's own"
    wants_disks = {"_bundle_ct_per_node_list": [2], "segment_size": None, "node_resource_constraints": [{"ssd": 1}]}
    assert nodes_of(*nemo_cluster(**wants_disks)._create_placement_groups_internal("PACK")) == ["mate"] * 2
    with pytest.raises(gm.InputError, match="the same resources on every node"):
        nemo_cluster(node_resource_constraints=[{"ssd": 1}, None, {}])._create_placement_groups_internal("PACK")


def test_openrlhfs_rank_is_its_bundle_and_no_engine_is_cut():
    leave_a_gap()
    group = openrlhf.placement_group(4, engine_size=2, rules={"nodes": "rack1,wide"}, timeout=60)
    assert group.bundle_specs == [{"GPU": 1, "CPU": 1}] * 4
    landed = where([in_bundle(group, rank, 0.2) for rank in range(4)])
    assert [node for node, _ in landed] == ["rack1", "rack1", "wide", "wide"]
    assert landed == sorted(set(landed))


def test_openrlhf_is_refused_an_order_that_bundles_cannot_have():
    topology = gm.Cluster(nodes=[{"name": "wide", "gpus": 4, "nvlink": [[0, 2], [1, 3]]}])
    with pytest.raises(gm.InputError, match="which OpenRLHF cannot follow"):
        openrlhf.placement_group(4, rules={"together": {"nvlink": 2}}, topology=topology, timeout=60)
    assert not live.groups()


def test_skyrl_is_told_each_bundles_node_and_gpu(monkeypatch):
    utils = SimpleNamespace(ResolvedPlacementGroup=lambda pg: SimpleNamespace(pg=pg))
    monkeypatch.setitem(sys.modules, "skyrl.train.utils.utils", utils)
    topology = gm.Cluster(nodes=[{"name": "wide", "gpus": 4, "nvlink": [[0, 2], [1, 3]]}])
    resolved = skyrl.placement_group(4, rules={"together": {"nvlink": 2}}, topology=topology, timeout=60)
    bundles, node_ids, gpus = zip(*resolved._bundle_placement, strict=True)
    assert gpus == (0, 2, 1, 3) and resolved.pg.bundle_specs == [{"GPU": 1, "CPU": 1}] * 4
    assert where([in_bundle(resolved.pg, index, 0.2) for index in bundles]) == [("wide", (gpu,)) for gpu in gpus]
    assert set(node_ids) == set(ray.util.placement_group_table(resolved.pg)["bundles_to_node_id"].values())


def test_a_vllm_engine_finds_its_workers_bundles_beside_trainers():
    def start_workers():
        import os

        group, share = ray.util.get_current_placement_group(), float(os.environ["VLLM_RAY_PER_WORKER_GPUS"])
        bundles = map(int, os.environ["VLLM_RAY_BUNDLE_INDICES"].split(","))
        workers = [
            live.Worker.options(num_gpus=share, scheduling_strategy=live.inside(group, index)).remote()
            for index in bundles
        ]
        return ray.get([worker.where.remote() for worker in workers]), os.environ["MINE"]

    roles = {
        "train": gm.Role(ranks=4, gpu=0.43, nodes="rack[1-2]"),
        "rollout": gm.Role(ranks=4, gpu=0.57, colocate="train"),
    }
    with gm.place(gm.Gang(roles=roles), timeout=60) as placement:
        trainer = live.actor(**placement["train"][3].options())
        engine = live.actor(**vllm.engine_options(placement["rollout"][2:], runtime_env={"env_vars": {"MINE": "x"}}))
        assert where([trainer, engine]) == [RACK[3], ("rack2", ())]
        assert ray.get(engine.call.remote(start_workers), timeout=120) == (RACK[2:], "x")


@pytest.mark.parametrize(
    ("roles", "layout", "cause"),
    [
        ({"a": {"ranks": 1, "gpu": 2}}, "single", "give the role a rank for each GPU"),
        ({"a": {"ranks": 2, "ranks_per_node": 1}}, "per_node", "several placement groups"),
        ({"a": {"ranks": 3, "gpu": 0.3, "stack": True, "nodes": "head"}}, "single", "share a GPU"),
        ({"a": {"ranks": 1}, "b": {"ranks": 1, "gpu": 2}}, "single", "vLLM refuses such a placement group"),
    ],
)
def test_ranks_that_vllm_could_not_use_are_refused(roles, layout, cause):
    with gm.place(gm.Gang(roles=roles), layout=layout, timeout=60) as placement:
        with pytest.raises(gm.InputError, match=cause):
            vllm.engine_options(placement["a"])
        with pytest.raises(gm.InputError, match="expected the ranks of one engine"):
            vllm.engine_options(placement)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"gpu": 0.5}, "rules.gpu: is not a rule that an adapter takes; those are name, "),
        ({"together": {"node": 4}}, "rules.together.node: is already 2"),
        ({"segment": 3}, "does not divide"),
        (gm.Role(ranks=1), "rules: expected a mapping"),
    ],
)
def test_rules_cannot_change_what_the_framework_needs(rules, message):
    with pytest.raises(gm.InputError, match=message):
        openrlhf.placement_group(4, gpus_per_node=2, engine_size=2, rules=rules, timeout=0)
