"""Links between two GPUs of a node, named as in `nvidia-smi topo -m`, and how good each is."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

# The scale is that of NVIDIA's go-gpuallocator. SOC is the old name of SYS, and XGMI is AMD's direct link.
_SCORES = {"X": 0, "SYS": 10, "SOC": 10, "NODE": 20, "PHB": 30, "PXB": 40, "PIX": 50, "PSB": 60, "XGMI": 100}
_NVLINKS = re.compile(r"NV([1-9][0-9]?)")


def is_link(name: str) -> bool:
    return name in _SCORES or _NVLINKS.fullmatch(name) is not None


@lru_cache(maxsize=128)
def _worth(name: str) -> int:
    return _SCORES[name] if name in _SCORES else 100 * int(name[2:])


def is_direct(name: str) -> bool:
    return _worth(name) >= 100


def score(rows: Sequence[Sequence[str]], gpus: Sequence[int]) -> int:
    """Return the sum over every pair of these GPUs."""
    return sum(_worth(rows[one][other]) for one, other in combinations(gpus, 2))
