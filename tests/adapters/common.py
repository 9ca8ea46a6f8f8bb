"""What the adapters' tests share with the checks against the real frameworks."""

import argparse

import ray

from tests import live

RACK = [("rack1", (0,)), ("rack1", (1,)), ("rack2", (0,)), ("rack2", (1,))]


def where(actors):
    return ray.get([actor.where.remote() for actor in actors], timeout=600)


def leave_a_gap():
    """Leave GPUs 0, 2 and 3 of the node `wide` free."""
    first, _ = (live.ready_group([{"GPU": 1}], "wide") for _ in range(2))
    ray.util.remove_placement_group(first)
    live.eventually(lambda: live.gpus_taken() == 1)


def slime_args(**changes):
    sizes = {"actor_num_nodes": 1, "actor_num_gpus_per_node": 2, "num_gpus_per_node": 2}
    sizes |= {"rollout_num_gpus": 2, "rollout_num_gpus_per_engine": 2}
    switches = ("colocate", "use_critic", "rollout_external", "debug_train_only", "debug_rollout_only", "sglang_config")
    return argparse.Namespace(**{**sizes, **dict.fromkeys(switches), **changes})
