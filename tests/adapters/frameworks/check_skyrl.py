from types import SimpleNamespace

import ray

from gpumuster.adapters import skyrl
from tests.adapters.common import RACK, where
from tests.adapters.frameworks.stand_ins import here, stand_in


def test_skyrls_trainers_and_servers_and_its_own_probe():
    servers = "skyrl.backends.skyrl_train.inference_servers"
    stand_in("skyrl.backends.backend", f"{servers}.vllm_server_actor", "flash_attn", "xgrammar")
    from skyrl.backends.skyrl_train.inference_servers.server_group import ServerGroup
    from skyrl.backends.skyrl_train.workers.worker import PPORayActorGroup
    from skyrl.train.utils.utils import _probe_bundle_placement

    @ray.remote
    class Trainer:
        def __init__(self, rank, **_):
            self.rank = rank

        def get_master_addr_port(self):
            return "127.0.0.1", 1

        def init_worker_process_group(self):
            pass

        def get_mesh_rank(self):
            return SimpleNamespace(dp_size=4)

        def where(self):
            return self.rank, here()

    class Server:
        compute_num_gpus_per_server = staticmethod(lambda _: 2)
        prepare_server_kwargs = staticmethod(lambda *_, _gpu_ids: {"gpus": _gpu_ids})

        def __init__(self, *_, bundle_indices, gpus, **__):
            self.given = bundle_indices, gpus

        def where(self):
            return here()[0], *self.given

    resolved = skyrl.placement_group(4, gpus_per_node=2, engine_size=2, rules={"segment": 2}, timeout=60)
    assert (resolved.num_nodes, resolved.num_gpus_per_node) == (2, 2)
    probed = [(index, node, int(gpu)) for index, node, gpu in _probe_bundle_placement(resolved.pg)]
    assert sorted(probed) == sorted(resolved._get_bundle_placement())
    engines = ServerGroup(None, 2, placement_group=resolved, server_actor_cls=Server)._create_actors()
    trainers = PPORayActorGroup(None, 2, 2, Trainer, pg=resolved, num_gpus_per_actor=0.2, colocate_all=True)
    assert where(trainers._actor_handlers) == list(enumerate(RACK))
    assert where(engines) == [("rack1", [0, 1], [0, 1]), ("rack2", [2, 3], [0, 1])]
