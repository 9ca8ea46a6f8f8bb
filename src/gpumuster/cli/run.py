"""Place a gang and run one process for each rank."""

from __future__ import annotations

import argparse
import contextlib
import functools
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpumuster.cli import cluster_flags, job_flags
from gpumuster.cli.rank_output import RankOutput, log_file, prepare_log_dir
from gpumuster.cli.render import show_plan
from gpumuster.cli.terminal import Terminal, print_json
from gpumuster.formats.files import load_cluster, load_topology, naming
from gpumuster.model import values, words
from gpumuster.model.cluster import Cluster
from gpumuster.model.errors import InputError
from gpumuster.model.gang import Gang
from gpumuster.runtime.loopback import keep_ray_on_loopback

if TYPE_CHECKING:
    from gpumuster.model.plan import Plan
    from gpumuster.runtime.launch import Result

# As with `docker run` and `timeout`, so that it is not taken for a rank's own status.
OWN_FAILURE = 125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "muster run [JOB] [options] [-- CMD...]"
    parser.add_argument("job", nargs="?", metavar="JOB", help="the job file; CMD serves its roles that have no command")
    parser.add_argument(
        "--local", metavar="CLUSTER", help="start a Ray cluster on this machine, shaped like this cluster file"
    )
    parser.add_argument("--wait-timeout", metavar="D", help="give up after waiting this long, such as 10s or 5m")
    parser.add_argument(
        "--fail-if-never", action="store_true", help="give up at once if it would not fit an idle cluster"
    )
    parser.add_argument("--log-every", metavar="D", default="30s", help="how often to say why it waits (default 30s)")
    parser.add_argument("--working-dir", metavar="DIR", help="the folder to ship to the ranks (default .)")
    parser.add_argument("--log-dir", metavar="DIR", type=Path, help="also append each rank's output to a file here")
    cluster_flags.add_arguments(parser)
    job_flags.add_arguments(parser)


@dataclass(frozen=True)
class _Request:
    """The command line, with all of it checked that can be without Ray."""

    gang: Gang
    commands: dict[str, list[str]]
    working_dir: str
    local: Cluster | None
    topology: Cluster | None
    timeout: float | None
    log_every: float

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> _Request:
        gang = job_flags.gang_from(arguments)
        if arguments.local and arguments.address:
            raise InputError("starts a cluster of its own, so it cannot go with --address", "--local")
        local = None if arguments.local is None else load_cluster(arguments.local)
        log_every = values.at("--log-every", values.positive_duration, arguments.log_every)
        return cls(
            gang=gang,
            commands=_commands(gang, arguments),
            working_dir=_working_dir(gang, arguments),
            local=local,
            topology=local if arguments.topology is None else load_topology(arguments.topology),
            timeout=None
            if arguments.wait_timeout is None
            else values.at("--wait-timeout", values.duration, arguments.wait_timeout),
            log_every=log_every,
        )


def _commands(gang: Gang, arguments: argparse.Namespace) -> dict[str, list[str]]:
    commands = {}
    for name, role in gang.roles.items():
        commands[name] = (
            ["sh", "-c", role.command] if isinstance(role.command, str) else list(role.command or arguments.command)
        )
        if not commands[name]:
            field = f"roles.{name}.command" if arguments.job else None
            raise InputError("there is no command to run; give one after `--`", field, arguments.job)
    if arguments.command and all(role.command for role in gang.roles.values()):
        raise InputError("every role has its own command, so the one after `--` would not run", file=arguments.job)
    return commands


def _working_dir(gang: Gang, arguments: argparse.Namespace) -> str:
    folder = str(arguments.working_dir or gang.runtime_env.get("working_dir") or ".")
    if "://" not in folder and not Path(folder).is_dir() and not (folder.endswith(".zip") and Path(folder).is_file()):
        place = ("--working-dir", None) if arguments.working_dir else ("runtime_env.working_dir", arguments.job)
        raise InputError(f"{folder!r} is not a folder", *place)
    return folder


def main(arguments: argparse.Namespace) -> int:
    request = _Request.of(arguments)
    if arguments.log_dir:
        prepare_log_dir(arguments.log_dir, request.gang)
    if request.local:
        keep_ray_on_loopback()
    received: list[int] = []
    try:
        plan, result = _run(request, arguments, received)
    except KeyboardInterrupt:
        return 128 + next(iter(received), signal.SIGINT)
    errors = Terminal(sys.stderr)
    if rank := result.failed:
        where = f"{rank.node}{' GPU ' + words.ranges(rank.gpus) if rank.gpus else ''}"
        how = f"was killed by {_SIGNALS[result.status]}" if result.status in _SIGNALS else "failed"
        log = f" Its log is {log_file(arguments.log_dir, (rank.role, rank.rank))}." if arguments.log_dir else ""
        errors.complain(f"{rank.role} rank {rank.rank} on {where} {how} (status {result.status}).{log}")
    if arguments.json:
        document = plan.to_dict()
        for entry in document["ranks"]:
            entry["status"] = result.statuses.get((entry["role"], entry["rank"]))
        failed = result.failed and {"role": result.failed.role, "rank": result.failed.rank}
        print_json({**document, "status": result.status, "failed": failed})
    return result.status


_SIGNALS = {128 + number: number.name for number in signal.Signals}


def _run(request: _Request, arguments: argparse.Namespace, received: list[int]) -> tuple[Plan, Result]:
    # Late: Ray reads the loopback settings when it is imported, and bad input should not wait for that.
    from gpumuster.runtime import launch, local
    from gpumuster.runtime.connect import connect
    from gpumuster.runtime.place import place
    from gpumuster.runtime.shipping import split_runtime_env

    gang, errors = request.gang, Terminal(sys.stderr)
    with naming(arguments.job):
        for_job, for_ranks = split_runtime_env(gang.runtime_env, request.working_dir, arguments.log_dir)
    output = RankOutput(
        gang, {"out": errors if arguments.json else Terminal(sys.stdout), "err": errors}, arguments.log_dir
    )
    with contextlib.ExitStack() as stack:
        env: dict[str, str] = {}
        if request.local:
            with naming(arguments.local):
                cluster = local.LocalCluster(request.local, runtime_env=for_job)
            errors.print(f"muster: starting a local Ray cluster of {words.counted(len(request.local.nodes), 'node')}")
            env = stack.enter_context(cluster).rank_env
        else:
            connect(arguments.address, quiet=True, runtime_env=for_job)
        # Only now: Ray installs a SIGTERM handler of its own when it starts.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, functools.partial(_interrupt, received))
        placement = stack.enter_context(
            place(
                gang,
                timeout=request.timeout,
                fail_if_never=arguments.fail_if_never,
                log_every=request.log_every,
                topology=request.topology,
            )
        )
        show_plan(errors, gang, placement._view.cluster, placement.plan)
        errors.print("")
        result = launch.Launch(gang, placement, output.write, output.show_stale_lines).run(
            request.commands, for_ranks, env
        )
        return placement.plan, result


def _interrupt(received: list[int], number: int, _: Any) -> None:
    # Noted apart, since Ray replaces an interrupt that comes during one of its calls with its own.
    received.append(number)
    raise KeyboardInterrupt
