import ray

from gpumuster.adapters import openrlhf
from tests.adapters.common import RACK, where
from tests.adapters.frameworks.stand_ins import here, stand_in


def test_openrlhfs_trainers_and_engines_agree_on_the_order(monkeypatch):
    stand_in("openrlhf.models", "openrlhf.utils.deepspeed", "xgrammar")
    from openrlhf.trainer.ray import launcher, vllm_engine

    @ray.remote
    class Trainer:
        def __init__(self, world_size, rank, master_addr, master_port):
            self.rank = rank

        def get_master_addr_port(self):
            return "127.0.0.1", 1

        def where(self):
            return self.rank, here()

    @ray.remote
    class Engine:
        def __init__(self, bundle_indices, **_):
            self.bundles = bundle_indices

        def where(self):
            return self.bundles, here()[0]

    monkeypatch.setattr(vllm_engine, "RolloutRayActor", Engine)
    group = openrlhf.placement_group(4, gpus_per_node=2, engine_size=2, rules={"segment": 2}, timeout=60)
    engines = vllm_engine.create_vllm_engines(2, 2, "model", 0, False, False, False, 8, shared_pg=group)
    trainers = launcher.RayActorGroup(2, 2, Trainer, pg=group, num_gpus_per_actor=0.2)
    assert where(trainers._actor_handlers) == list(enumerate(RACK))
    assert where(engines) == [([0, 1], "rack1"), ([2, 3], "rack2")]
