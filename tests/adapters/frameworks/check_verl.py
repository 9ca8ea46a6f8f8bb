import os

import ray
from verl.single_controller.base import Worker
from verl.single_controller.ray.base import (
    RayClassWithInitArgs,
    RayWorkerGroup,
    ResourcePoolManager,
    split_resource_pool,
)

from gpumuster.adapters import verl
from tests.adapters.common import RACK, where
from tests.adapters.frameworks.stand_ins import here


def test_verls_worker_groups_on_a_pool_and_on_part_of_it():
    @ray.remote
    class Trainer(Worker):
        def where(self):
            return self.rank, os.environ["RAY_LOCAL_WORLD_SIZE"], here()

    manager = ResourcePoolManager({"global_pool": [2, 2], "reward_pool": [1]}, {"actor": "global_pool"})
    verl.create_resource_pool(manager, rules={"segment": 2}, timeout=60)
    pool = manager.get_resource_pool("actor")
    whole, half = (
        RayWorkerGroup(each, RayClassWithInitArgs(Trainer)) for each in (pool, split_resource_pool(pool, 2)[1])
    )
    assert where(whole.workers) == [(rank, "2", place) for rank, place in enumerate(RACK)]
    assert where(half.workers) == [(rank, "2", place) for rank, place in enumerate(RACK[2:])]
    assert manager.resource_pool_dict["reward_pool"].get_placement_groups()[0].bundle_count == 1
