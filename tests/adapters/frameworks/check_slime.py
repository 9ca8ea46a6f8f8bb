import itertools

import pytest

from gpumuster.adapters import slime
from tests.adapters.common import leave_a_gap, slime_args, where
from tests.adapters.frameworks.stand_ins import here, stand_in


@pytest.fixture(scope="module", autouse=True)
def without_sglang():
    stand_in("sglang", "sglang_router")


def test_slimes_trainers_and_engines_on_a_partly_used_node(monkeypatch):
    from slime.ray import placement_group, rollout

    class Trainer:
        def __init__(self, *_):
            pass

        def get_master_addr_and_port(self):
            return "127.0.0.1", 1

        def where(self):
            return here()

    class Engine:
        def __init__(self, args, base_gpu_id, **_):
            self.base_gpu_id = base_gpu_id

        def _get_current_node_ip_and_free_port(self, start_port=1, consecutive=1):
            return "127.0.0.1", start_port

        def init(self, **_):
            pass

        def where(self):
            return here(), self.base_gpu_id

    monkeypatch.setattr(rollout, "SGLangEngine", Engine)
    leave_a_gap()
    args = slime_args(
        actor_num_gpus_per_node=1, train_env_vars={}, offload_train=False, use_routing_replay=False, sglang_dp_size=1
    )
    groups = slime.create_placement_groups(args, rules={"nodes": "wide"}, timeout=60)
    trainers = placement_group.allocate_train_group(args, 1, 1, groups["actor"], actor_cls=Trainer)
    trainers._allocate_gpus_for_actor(groups["actor"], 0.4)
    engines = rollout.ServerGroup(args, groups["rollout"], [None], num_gpus_per_engine=2, num_new_engines=0)
    engines.start_engines()
    assert where(trainers._actor_handlers) == [("wide", (0,))]
    assert where(engines.all_engines) == [(("wide", (2,)), 2)]


def test_every_mode_has_slimes_own_sizes():
    from slime.ray.placement_group import _get_placement_group_layout

    switches = ("colocate", "rollout_external", "debug_train_only", "debug_rollout_only")
    for *on, engines in itertools.product(*[(False, True)] * 4, (0, 2, 4, 6, 10)):
        args = slime_args(**dict(zip(switches, on, strict=True)), actor_num_gpus_per_node=4, rollout_num_gpus=engines)
        roles, first_engine = slime._roles(args)
        assert (sum(role["ranks"] for role in roles.values()), first_engine) == _get_placement_group_layout(args)
