"""Observe, plan, reserve, verify, and wait or try again."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import get_args

import attrs

from gpumuster.model import values
from gpumuster.model.amounts import from_units
from gpumuster.model.cluster import Use, altered, free_gpu
from gpumuster.model.errors import InputError
from gpumuster.model.gang import Gang, Role, as_gang
from gpumuster.model.plan import Plan
from gpumuster.planning.planner import plan, review
from gpumuster.runtime.bundles import UNSTACKABLE, Bundle, Layout, bundles_for, on_rising_slots, schedule
from gpumuster.runtime.connect import ensure_connected
from gpumuster.runtime.observe import Observer, Topology
from gpumuster.runtime.placement import Placement
from gpumuster.runtime.reserve import LostRace, Reservation
from gpumuster.runtime.turns import Turn
from gpumuster.runtime.view import View
from gpumuster.runtime.waiting import Wait

logger = logging.getLogger("gpumuster")

_RACES_BEFORE_PADDING = 3
# A worker may first have to build the job's runtime environment, so verifying gets time of its own.
_VERIFY_SECONDS = (20.0, 120.0)
# Not the module's generator: the user's seed is theirs, and rivals with one seed would collide again.
_jitter = random.Random()


def place(
    gang: Gang | Role,
    *,
    timeout: float | None = None,
    fail_if_never: bool = False,
    log_every: float = 30,
    topology: Topology = None,
    layout: Layout = "single",
) -> Placement:
    """Reserve the whole gang, waiting until it fits and logging why it does not.

    Raises PlacementError after `timeout` seconds, or with `fail_if_never` as soon as the verdict is `never`.
    `topology` is a cluster file, or a Cluster, that says what Ray does not know about the nodes.
    `layout="per_node"` makes a placement group for each node of a role, with bundle index = local rank.
    """
    gang = as_gang(gang)
    _check_layout(gang, layout)
    wait = Wait(gang.name, timeout=timeout, log_every=log_every)
    observer = Observer(topology)
    ensure_connected()
    with Turn(gang, observer) as turn:
        return _place(gang, turn, observer, wait, layout, fail_if_never=fail_if_never)


def _check_layout(gang: Gang, layout: Layout) -> None:
    if layout not in get_args(Layout):
        raise InputError(values.expected("'single' or 'per_node'", layout).cause, "layout")
    if layout == "per_node" and (stacking := [name for name, role in gang.roles.items() if role.stack]):
        raise InputError(
            f"'per_node' gives each rank a bundle, but {stacking[0]!r} has 'stack' and shares them", "layout"
        )


def _place(gang: Gang, turn: Turn, observer: Observer, wait: Wait, layout: Layout, *, fail_if_never: bool) -> Placement:
    races_lost = 0
    while True:
        planned, view = turn.plan()
        if planned.verdict == "never" and fail_if_never:
            raise wait.error("cannot be placed", planned, gang, view.cluster)
        if planned.verdict != "fits":
            time.sleep(wait.go_on(planned, gang, view.cluster))
            continue
        padded = _padded_plan(gang, planned, view) if races_lost >= _RACES_BEFORE_PADDING else None
        try:
            placement = _reserve(
                gang,
                padded or planned,
                view,
                observer,
                wait,
                layout,
                padded=padded is not None,
                is_fussy=races_lost < 2,
            )
        except LostRace as race:
            races_lost += 1
            logger.info("%s lost a race: %s.", gang.name, race)
            if races_lost > _RACES_BEFORE_PADDING:
                remark = f"It has lost {races_lost} races for its GPUs; in the last, {race}."
                time.sleep(wait.go_on(planned, gang, view.cluster, remark))
            time.sleep(_jitter.uniform(0.02, 0.1 * min(races_lost, 5)))
            continue
        if padded:
            logger.warning(
                "%s lost %d races, so it holds at least 0.5001 of each GPU, which cannot stack.", gang.name, races_lost
            )
        wait.end()
        return placement


def _padded_plan(gang: Gang, planned: Plan, view: View) -> Plan | None:
    """Return a plan on GPUs that all have room for an unstackable bundle, if there is one and it would help."""
    if all(bundle.share >= UNSTACKABLE or not bundle.slots for bundle in bundles_for(gang, planned.ranks, view)):
        return None
    nodes = []
    for node in view.cluster.nodes:
        slivers = {gpu: from_units(free) for gpu, free in free_gpu(node).items() if free < UNSTACKABLE}
        nodes.append(altered(node, used=(*node.used, Use(by="slivers", gpu=slivers))))
    padded = plan(gang, attrs.evolve(view.cluster, nodes=nodes))
    return padded if padded.verdict == "fits" else None


def _reserve(
    gang: Gang,
    planned: Plan,
    view: View,
    observer: Observer,
    wait: Wait,
    layout: Layout,
    *,
    padded: bool,
    is_fussy: bool,
) -> Placement:
    bundles = bundles_for(gang, planned.ranks, view, layout=layout, padded=padded)
    if layout == "per_node":
        bundles = on_rising_slots(bundles)
        if (in_order := _reviewed(gang, planned, view, bundles)) is None:
            cause = "Ray gives a group's bundles rising GPUs, and here the gang's rules need another order"
            raise InputError(f"{cause}; use 'single'", "layout")
        planned = in_order
    steps = schedule(
        bundles, {node_id: view.free_by_slot(node_id) for node_id in {bundle.node_id for bundle in bundles}}
    )
    reservation = Reservation.named(gang.name)
    try:
        reservation.acquire(steps)
        least, most = _VERIFY_SECONDS
        given = reservation.given(view, steps.steered, min(max(wait.seconds_left, least), most))
        if any(slots != bundle.slots for bundle, slots in given.items()):
            for bundle, slots in given.items():
                observer.holders.saw_free(bundle.node_id, slots)
            real = {bundle: replace(bundle, slots=slots) for bundle, slots in given.items()}
            kept = _reviewed(gang, planned, view, real.values())
            if kept is None:
                raise LostRace("Ray gave other GPUs than planned, and they broke a rule")
            if is_fussy and _gpus_rise(planned) and not _gpus_rise(kept):
                raise LostRace("Ray gave other GPUs than planned, out of rank order")
            reservation.correct(real)
            planned = kept
        return Placement(gang, planned, view, reservation)
    except BaseException:
        reservation.release()
        raise


def _reviewed(gang: Gang, planned: Plan, view: View, bundles: Iterable[Bundle]) -> Plan | None:
    """Return the plan with each rank on its bundle's GPUs, or None if that breaks a rule."""
    gpus = {
        (rank.role, rank.rank): tuple(sorted(view.by_name[rank.node].node.devices[slot] for slot in bundle.slots))
        for bundle in bundles
        for rank in bundle.ranks
    }
    return review(gang, view.cluster, [attrs.evolve(rank, gpus=gpus[rank.role, rank.rank]) for rank in planned.ranks])


def _gpus_rise(planned: Plan) -> bool:
    return all(
        one.gpus <= other.gpus
        for one, other in pairwise(planned.ranks)
        if (one.role, one.node) == (other.role, other.node)
    )
