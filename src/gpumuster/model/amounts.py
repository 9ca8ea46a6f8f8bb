"""Amounts in Ray's own unit, 1/10,000, so that sums are exact."""

WHOLE = 10_000

# Ray's names, which no custom resource may take.
CPU = "CPU"
GPU = "GPU"
MEMORY = "memory"


def to_units(amount: float) -> int:
    return round(amount * WHOLE)


def from_units(units: int) -> float:
    """Return the amount, as an int when it is whole."""
    return units // WHOLE if units % WHOLE == 0 else units / WHOLE


def resource_units(cpu: float, memory: int, custom: dict[str, float]) -> dict[str, int]:
    """Return everything but GPU as one mapping in Ray's names, without the zeros."""
    amounts = {CPU: cpu, MEMORY: memory, **custom}
    return {name: to_units(amount) for name, amount in amounts.items() if amount}


def share_holding(memory: int, gpu_memory: int) -> int:
    """Return the least share of a GPU of that size that holds `memory` bytes."""
    return -(-memory * WHOLE // gpu_memory)
