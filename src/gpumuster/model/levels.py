"""Levels of the topology, and what counts as a value for one."""

import re

NUMA = "numa"
NVLINK = "nvlink"
NODE = "node"
NVLINK_DOMAIN = "nvlink_domain"
GPU_MODEL = "gpu_model"

IN_NODE = (NVLINK, NUMA)

# With a clique id after it, as Kubernetes and NCCL spell a domain, a zero UUID is still none.
_PLACEHOLDER = re.compile(r"|unknown|\[?n/a\]?|0{32}|0{8}(-0{4}){3}-0{12}([._:/-]\w+)?", re.IGNORECASE)


def is_known(value: str) -> bool:
    return _PLACEHOLDER.fullmatch(value.strip()) is None
