from functools import partial
from types import SimpleNamespace

import ray

import gpumuster as gm
from gpumuster.adapters import vllm
from tests import live
from tests.adapters.common import RACK
from tests.adapters.frameworks.stand_ins import here, stand_in


def test_vllms_executor_starts_its_workers_on_our_ranks():
    class Idle:
        """Takes the place of vLLM's worker, and stops the executor where it would load a model."""

        def __init__(self, rank, **_):
            self.rank = rank

        def where(self):
            return self.rank, here()

        def get_node_and_physical_gpu_ids(self):
            return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

        def create_dist_init_method(self):
            raise NotImplementedError

    def start_engine(size):
        stand_in("xgrammar")
        from vllm.config import ParallelConfig
        from vllm.platforms import current_platform
        from vllm.v1.executor import ray_executor_v2

        current_platform.ray_device_key = "GPU"
        ray_executor_v2.RayWorkerProc = Idle
        executor = object.__new__(ray_executor_v2.RayExecutorV2)
        executor.parallel_config = ParallelConfig(tensor_parallel_size=size, distributed_executor_backend="ray")
        executor.vllm_config = SimpleNamespace(instance_id=f"of{size}", weight_transfer_config=None)
        try:
            executor._init_executor()
        except NotImplementedError:
            return ray.get([handle.actor.where.remote() for handle in executor.ray_worker_handles])

    roles = {
        "train": gm.Role(ranks=4, gpu=0.6, ranks_per_node=2, segment=2),
        "rollout": gm.Role(ranks=4, gpu=0.2, colocate="train"),
        "small": gm.Role(ranks=4, gpu=0.2, colocate="train"),
    }
    with gm.place(gm.Gang(roles=roles), timeout=60) as placement:
        assert ray.get([live.actor(**rank.options()).where.remote() for rank in placement["train"]]) == RACK
        for ranks, expected in [(placement["rollout"], RACK), (placement["small"][2:], RACK[2:])]:
            engine = live.actor(**vllm.engine_options(ranks))
            assert ray.get(engine.call.remote(partial(start_engine, len(ranks)))) == list(enumerate(expected))
