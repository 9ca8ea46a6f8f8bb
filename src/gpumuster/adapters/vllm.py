"""vLLM: the options of an actor whose engine starts its workers on given ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import gpumuster as gm
from gpumuster.adapters import _gangs

__all__ = ["engine_options"]


def engine_options(ranks: Sequence[gm.Rank], **overrides: Any) -> dict[str, Any]:
    """Return Ray's options for the actor of one engine, whose worker i then takes the GPU of `ranks[i]`.

    The engine needs `distributed_executor_backend="ray"`. A `runtime_env` among the overrides is merged in.
    """
    _check(ranks)
    first, given = ranks[0], overrides.pop("runtime_env", None) or {}
    env_vars = {
        "VLLM_RAY_BUNDLE_INDICES": ",".join(str(rank.bundle_index) for rank in ranks),
        "VLLM_RAY_PER_WORKER_GPUS": str(min(rank.share for rank in ranks)),
        # Some versions of Ray hide every GPU from an actor that asks for none, and vLLM looks at them as it starts.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    return {
        "num_gpus": 0,
        "num_cpus": 0,
        # Beside its first worker: vLLM takes the lowest ranks to be those that share its memory.
        "scheduling_strategy": PlacementGroupSchedulingStrategy(
            first.placement_group, first.bundle_index, placement_group_capture_child_tasks=True
        ),
        "runtime_env": {**given, "env_vars": {**env_vars, **(given.get("env_vars") or {})}},
        **overrides,
    }


def _check(ranks: Sequence[gm.Rank]) -> None:
    if not isinstance(ranks, Sequence) or not ranks or not all(isinstance(rank, gm.Rank) for rank in ranks):
        cause = 'expected the ranks of one engine, such as placement["rollout"][:4]'
    elif any(len(rank.gpus) != 1 for rank in ranks):
        cause = "a vLLM worker has one GPU or a share of one; give the role a rank for each GPU"
    elif len(_gangs.groups_of(ranks)) > 1:
        cause = "lie in several placement groups, and vLLM takes one; place them with layout='single'"
    elif len({rank.bundle_index for rank in ranks}) < len(ranks):
        cause = "two of them share a GPU, which workers of one engine cannot"
    elif any(bundle.get("GPU", 0) > 1 for bundle in ranks[0].placement_group.bundle_specs):
        cause = "another role of their gang has several GPUs a rank, and vLLM refuses such a placement group"
    else:
        return
    raise gm.InputError(cause, "ranks")
