"""Ranks' output: whole lines under a prefix on the terminal, and as it came in the log folder."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from pathlib import Path

from gpumuster.cli.terminal import Terminal, columns
from gpumuster.model.errors import InputError
from gpumuster.model.gang import Gang

RankKey = tuple[str, int]

# A progress bar ends its lines with a carriage return. One at the very end may yet be half of a CRLF.
_LINE_END = re.compile(rb"\r*\n|\r+(?=[^\r\n])")
# A line without an end is shown once it is this old or this long.
_PATIENCE = 1.0
_LONGEST_LINE = 1 << 20


def prepare_log_dir(folder: Path, gang: Gang) -> None:
    """Make the folder and an empty log for each rank, so that a bad path shows before anything is reserved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, role in gang.roles.items():
            for rank in range(role.ranks):
                log_file(folder, (name, rank)).touch()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}", "--log-dir") from None


def log_file(folder: Path, key: RankKey) -> Path:
    return folder / f"{_file_name(key[0])}-{key[1]}.log"


def _file_name(role: str) -> str:
    return role.replace("%", "%25").replace("/", "%2F")


def keep_dumps(folder: Path, restart: int, dumps: Mapping[RankKey, Mapping[str, bytes]]) -> list[Path]:
    """Write each rank's dumps, given by backend, and return the roles' folders. Raises OSError."""
    folders = {role: folder / "dumps" / f"{_file_name(role)}-{restart}" for role, _ in dumps}
    for each in folders.values():
        each.mkdir(parents=True, exist_ok=True)
        # One that is left from an earlier run would make its rank seem to lag.
        for stale in each.glob("*_rank_*"):
            stale.unlink()
    for (role, rank), by_backend in dumps.items():
        for backend, data in by_backend.items():
            (folders[role] / f"{backend}_rank_{rank}").write_bytes(data)
    return list(folders.values())


class RankOutput:
    def __init__(self, gang: Gang, streams: dict[str, Terminal], log_dir: Path | None) -> None:
        self._streams = streams
        self._log_dir = log_dir
        self._colours = {role: number for number, role in enumerate(gang.roles)}
        self._width = max(columns(f"[{name} {role.ranks - 1}]") for name, role in gang.roles.items())
        self._unfinished: dict[tuple[RankKey, str], tuple[bytes, float]] = {}
        self._is_broken = False

    def write(self, key: RankKey, stream: str, data: bytes) -> None:
        """Take the next bytes of a rank's "out" or "err". None at all end the stream."""
        if data:
            self._log(key, data)
        held, since = self._unfinished.pop((key, stream), (b"", 0.0))
        *lines, rest = _LINE_END.split(held + data)
        if rest and (not data or len(rest) > _LONGEST_LINE):
            lines.append(rest.rstrip(b"\r"))
        elif rest:
            self._unfinished[key, stream] = rest, since if held and not lines else time.monotonic()
        self._show(key, stream, lines)

    def show_stale_lines(self) -> None:
        for (key, stream), (_, since) in list(self._unfinished.items()):
            if time.monotonic() > since + _PATIENCE:
                self.write(key, stream, b"")

    def _log(self, key: RankKey, data: bytes) -> None:
        if self._log_dir is None:
            return
        try:
            # Opened each time: a gang can have more ranks than a process may have open files.
            with log_file(self._log_dir, key).open("ab") as log:
                log.write(data)
        except OSError as error:
            # A full disk is no reason to lose the job.
            self._streams["err"].print(f"muster: no more logs go to {self._log_dir}: {error.strerror}")
            self._log_dir = None

    def _show(self, key: RankKey, stream: str, lines: list[bytes]) -> None:
        if not lines or self._is_broken:
            return
        terminal, label = self._streams[stream], f"[{key[0]} {key[1]}]"
        prefix = (terminal.paint(label, self._colours[key[0]]) + " " * (1 + self._width - columns(label))).encode()
        try:
            terminal.stream.buffer.write(b"".join(prefix + line + b"\n" for line in lines))
            terminal.stream.buffer.flush()
        except BrokenPipeError:
            self._is_broken = True
            raise
