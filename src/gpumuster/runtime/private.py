"""Every private Ray API that gpumuster uses, behind plain values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray._private import ray_constants, services, state
from ray.core.generated import gcs_pb2
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

from gpumuster.model.amounts import GPU, to_units
from gpumuster.runtime.allocator import truncated

_KV_NAMESPACE = "gpumuster"
_IN_BUNDLE = re.compile(r"GPU_group_(\d+)_([0-9a-f]+)")

BundleId = tuple[str, int]  # the group's id, and the bundle's index in it


@dataclass(frozen=True)
class Worker:
    """An actor or a running task."""

    node_id: str
    name: str
    gpus: Mapping[int, int]  # units by slot, outside any bundle
    gpus_in_bundles: Mapping[BundleId, frozenset[int]]
    others: Mapping[str, int]


@dataclass(frozen=True)
class GroupBundle:
    index: int
    node_id: str | None
    resources: Mapping[str, int]
    selector: Mapping[str, str]


@dataclass(frozen=True)
class Group:
    """A placement group that has not been removed."""

    id: str
    name: str
    job_id: str
    strategy: str
    bundles: tuple[GroupBundle, ...]


def _tables() -> Any:
    return state.state._connect_and_get_accessor()


def _in_units(resources: Mapping[str, float]) -> dict[str, int]:
    return {name: truncated(amount) for name, amount in resources.items()}


def available() -> dict[str, dict[str, int]]:
    """Return each node's free resources. They are sums, and up to 0.1 s old."""
    return {
        node_id: {name: to_units(amount) for name, amount in resources.items()}
        for node_id, resources in state.available_resources_per_node().items()
    }


def is_idle(bundle: BundleId, gpu: int, available_on_node: Mapping[str, int]) -> bool:
    """Return whether nothing has any of a bundle's GPU."""
    suffix = f"_group_{bundle[1]}_{bundle[0]}"
    # Sums that do not have the bundle at all are from before it was made.
    return f"bundle{suffix}" not in available_on_node or available_on_node.get(GPU + suffix) == gpu


def _worker(node_id: str, name: str, slots: Mapping[str, Mapping[int, float]], others: Mapping[str, float]) -> Worker:
    matches = ((_IN_BUNDLE.fullmatch(resource), held) for resource, held in slots.items())
    return Worker(
        node_id=node_id,
        name=name,
        gpus={slot: to_units(amount) for slot, amount in slots.get(GPU, {}).items()},
        gpus_in_bundles={(match[2], int(match[1])): frozenset(held) for match, held in matches if match},
        others={resource: truncated(amount) for resource, amount in others.items() if resource != GPU},
    )


def actors() -> list[Worker]:
    """Return the actors that have a worker, those still in their constructor included."""
    found = []
    for stage in ("ALIVE", "PENDING_CREATION"):
        for actor in map(gcs_pb2.ActorTableData.FromString, _tables().get_actor_table(None, stage)):
            slots = {
                entry.name: {part.index: part.quantity for part in entry.resource_ids}
                for entry in actor.resource_mapping
            }
            name = actor.name or f"{actor.class_name} (pid {actor.pid})"
            if slots:
                found.append(_worker(actor.address.node_id.hex(), name, slots, actor.required_resources))
    return found


def tasks(raylets: Mapping[str, str], seconds: float) -> list[Worker]:
    """Return the running tasks of these nodes, given as id to address. One that does not answer has none."""
    import grpc
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

    channels = {node_id: init_grpc_channel(address) for node_id, address in raylets.items()}
    request = node_manager_pb2.GetNodeStatsRequest(include_memory_info=False)
    found = []
    try:
        calls = {
            node_id: node_manager_pb2_grpc.NodeManagerServiceStub(channel).GetNodeStats.future(request, timeout=seconds)
            for node_id, channel in channels.items()
        }
        for node_id, call in calls.items():
            try:
                workers = call.result().core_workers_stats
            except grpc.RpcError:
                continue
            found += [_task(node_id, worker) for worker in workers if not worker.actor_id.strip(b"\xff")]
    finally:
        for channel in channels.values():
            channel.close()
    return found


def _task(node_id: str, worker: Any) -> Worker:
    slots = {
        resource: {part.slot: part.allocation for part in held.resource_slots}
        for resource, held in worker.used_resources.items()
    }
    name = f"a task of job {worker.job_id.hex()} (pid {worker.pid})"
    return _worker(node_id, name, slots, {resource: sum(held.values()) for resource, held in slots.items()})


def groups() -> list[Group]:
    """Return the placement groups, oldest first."""
    from ray.core.generated.common_pb2 import PlacementStrategy

    rows = [
        row
        for row in map(gcs_pb2.PlacementGroupTableData.FromString, _tables().get_placement_group_table())
        if row.state != row.REMOVED
    ]
    return [
        Group(
            id=row.placement_group_id.hex(),
            name=row.name,
            job_id=row.creator_job_id.hex(),
            strategy=PlacementStrategy.Name(row.strategy),
            bundles=tuple(
                GroupBundle(
                    index=bundle.bundle_id.bundle_index,
                    node_id=bundle.node_id.hex() if bundle.node_id.strip(b"\xff") else None,
                    resources=_in_units(bundle.unit_resources),
                    selector=dict(bundle.label_selector),
                )
                for bundle in row.bundles
            ),
        )
        for row in sorted(rows, key=lambda row: row.stats.creation_request_received_ns)
    ]


def group_handle(group_id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id)))


def live_job_ids() -> set[str]:
    return {job["JobID"] for job in state.jobs() if not job["IsDead"]}


def kv_put(key: str, value: bytes, namespace: str = _KV_NAMESPACE) -> None:
    internal_kv._internal_kv_put(key, value, namespace=namespace)


def kv_get(key: str, namespace: str = _KV_NAMESPACE) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=namespace)
    return value


def kv_delete(key: str, namespace: str = _KV_NAMESPACE) -> None:
    internal_kv._internal_kv_del(key, namespace=namespace)


def kv_keys(namespace: str = _KV_NAMESPACE) -> Iterable[str]:
    return [key.decode() for key in internal_kv._internal_kv_list("", namespace=namespace)]


def gpu_probe() -> Callable[[], tuple[list[int], list[str] | None]]:
    """Return a task's body that tells its GPU slots and the devices that its raylet was given.

    Being nested, it is pickled by value, so workers need no gpumuster.
    """

    def muster_probe() -> tuple[list[int], list[str] | None]:
        from ray._private.worker import global_worker

        held = global_worker.core_worker.resource_ids()
        slots = {slot for name, parts in held.items() if name.startswith("GPU_group_") for slot, _ in parts}
        return sorted(slots), global_worker.original_visible_accelerator_ids.get("GPU")

    return muster_probe


def default_address() -> str:
    """Return the cluster that `ray.init("auto")` would choose. Raises ConnectionError if there is none."""
    address: str = services.get_ray_address_from_environment("auto", None)
    return address


def speaks_grpc(address: str, seconds: float) -> bool:
    import grpc
    from ray._private.grpc_utils import init_grpc_channel

    with init_grpc_channel(address) as channel:
        ready = grpc.channel_ready_future(channel)
        try:
            ready.result(timeout=seconds)
        except grpc.FutureTimeoutError:
            ready.cancel()
            return False
    return True


def agent_pids(local_node: Any) -> list[int]:
    """Return the processes that the raylet of a node started here has started in turn."""
    import psutil  # Ray brings its own

    raylet = local_node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process
    return [child.pid for child in psutil.Process(raylet.pid).children()]


def stays_on_loopback() -> bool:
    return not ray_constants.ENABLE_RAY_CLUSTER


def is_client() -> bool:
    return bool(ray.util.client.ray.is_connected())
