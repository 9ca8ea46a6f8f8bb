import sys

import pytest
from nemo_rl.distributed import ray_actor_environment_registry, virtual_cluster, worker_groups

from gpumuster.adapters import nemo_rl
from tests import live
from tests.adapters.common import RACK, where

# NeMo RL finds a worker by the name of its module.
WORKER = """
import os
import ray

@ray.remote
class Worker:
    def where(self):
        node = ray.get_runtime_context().get_node_labels()["muster/name"]
        return int(os.environ["RANK"]), (node, tuple(map(int, ray.get_gpu_ids())))
"""


@pytest.mark.parametrize("unified", [False, True])
def test_nemo_rls_worker_group_in_both_layouts(unified, tmp_path, monkeypatch):
    (tmp_path / "idle.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(ray_actor_environment_registry.ACTOR_ENVIRONMENT_REGISTRY, "idle.Worker", sys.executable)
    kind = nemo_rl.virtual_cluster(virtual_cluster.RayVirtualCluster, timeout=60)
    cluster = kind([2, 2], num_gpus_per_node=2, max_colocated_worker_groups=2, segment_size=2, name="policy")
    assert len(cluster._init_placement_groups(use_unified_pg=unified)) == (1 if unified else 2)
    # As NeMo RL's policy does.
    tied = [(rank // 2, [index]) for rank, index in enumerate(cluster._sorted_bundle_indices)] if unified else None
    builder = worker_groups.RayWorkerBuilder("idle.Worker")
    group = worker_groups.RayWorkerGroup(
        cluster, builder, name_prefix=f"w{unified}", bundle_indices_list=tied, env_vars={}
    )
    assert where(group.workers) == list(enumerate(RACK))
    cluster.shutdown()
    assert not live.groups()
