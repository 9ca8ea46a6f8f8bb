"""Which GPUs a value of CUDA_VISIBLE_DEVICES stands for."""

from collections.abc import Mapping, Sequence

from gpumuster.discovery.report import Discovery


def identifiers(found: Discovery) -> dict[str, int]:
    """Return the index of the GPU behind each UUID, those of MIG devices included."""
    return {
        uuid: gpu.index for gpu in found.gpus for uuid in (gpu.uuid, *(mig.uuid for mig in gpu.mig_devices)) if uuid
    }


def resolve(entries: Sequence[str], uuids: Mapping[str, int]) -> list[int]:
    """Return each entry's GPU index. As in CUDA, a UUID may be cut short, and a bad entry ends the list."""
    indices = []
    for entry in map(str.strip, entries):
        # The old form of a MIG id is MIG-GPU-<uuid>/<instance>/<instance>.
        wanted = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
        matches = {index for uuid, index in uuids.items() if wanted and uuid.lower().startswith(wanted.lower())}
        if entry.isdecimal() and len(entry) < 4:
            matches = {int(entry)}
        if len(matches) != 1:
            break
        indices.append(matches.pop())
    return indices


def visible_count(found: Discovery, entries: Sequence[str] | None) -> int:
    """Return how many GPUs a process with this CUDA_VISIBLE_DEVICES has."""
    if entries is None:
        return len(found.gpus)
    present, count = {gpu.index for gpu in found.gpus}, 0
    has_mig = any(gpu.mig_devices for gpu in found.gpus)
    for entry in entries:
        # nvidia-smi's XML does not tell the UUIDs of MIG devices.
        is_mig = has_mig and entry.strip().startswith("MIG-")
        if not is_mig and not present.intersection(resolve([entry], identifiers(found))):
            break
        count += 1
    # CUDA sees nothing at all if a device is named twice.
    return count if len(set(entries[:count])) == count else 0
