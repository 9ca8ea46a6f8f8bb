"""One attempt at getting raw output from a machine's GPU tools, within a deadline.

This is shipped to workers by value, so it imports nothing of gpumuster and returns plain data.
"""

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

SMI_VARIABLE = "MUSTER_SMI"
MOST_BYTES = 16 << 20

_SMI_FOLDERS = "/usr/bin:/bin:/usr/local/nvidia/bin:/usr/lib/wsl/lib:/opt/rocm/bin"
_NO_LIBRARY = 12
_CORRUPT_INFOROM = 14
_SECONDS_TO_DIE = 0.5
_AMD_TOOLS = {
    "amd-smi": ["static", "--json"],
    "rocm-smi": [
        "--showproductname",
        "--showuniqueid",
        "--showbus",
        "--showmeminfo",
        "vram",
        "--showdriverversion",
        "--showtopo",
        "--json",
    ],
}

# Probes that outlived SIGKILL, as one stuck in a wedged driver does. Another would only get stuck too.
_abandoned: list["_Probe"] = []


class _Failure(Exception):
    """With `status` where the program did exit."""

    def __init__(self, text: str, status: int | None = None, output: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.output = output


class _Probe:
    def __init__(self, argv: list[str]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self.out, self.err = bytearray(), bytearray()
        self._open = selectors.DefaultSelector()
        for stream, buffer in ((self.process.stdout, self.out), (self.process.stderr, self.err)):
            self._open.register(stream, selectors.EVENT_READ, buffer)  # type: ignore[arg-type]

    @property
    def is_flooding(self) -> bool:
        return len(self.out) + len(self.err) > MOST_BYTES

    def read(self, seconds: float) -> bool:
        """Take what it has written, and return whether there was anything."""
        if not self._open.get_map():
            time.sleep(min(seconds, 0.005))
            return False
        ready = self._open.select(seconds)
        for key, _ in ready:
            if data := os.read(key.fd, 1 << 20):
                key.data.extend(b"" if self.is_flooding else data)
            else:
                self._open.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]
        return bool(ready)

    def is_gone(self) -> bool:
        # Its pipes tell of a child too, such as the real program behind a wrapper.
        for _ in range(3):
            self.read(0)
        return self.process.poll() is not None and not self._open.get_map()

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        give_up = time.monotonic() + _SECONDS_TO_DIE
        while not self.is_gone():
            if time.monotonic() > give_up:
                _abandoned.append(self)
                return
            self.read(0.01)


def _run(name: str, argv: list[str], deadline: float) -> str:
    _abandoned[:] = [probe for probe in _abandoned if not probe.is_gone()]
    if _abandoned:
        raise _Failure(f"{name} was not started: an earlier probe (pid {_abandoned[0].process.pid}) will not die")
    try:
        probe = _Probe(argv)
    except OSError as error:
        raise _Failure(f"{argv[0]} cannot be run: {error.strerror}", 127) from None
    try:
        while (status := probe.process.poll()) is None or probe.read(0):
            if probe.is_flooding:
                raise _Failure(f"{name} printed more than the limit of {MOST_BYTES >> 20} MiB", 0)
            if time.monotonic() > deadline:
                raise _Failure(f"{name} timed out")
            probe.read(0.02 if status is None else 0)
    except BaseException:
        probe.kill()
        raise
    output = probe.out.decode(errors="replace")
    if status:
        last_words = (probe.err.decode(errors="replace").strip() or output.strip()).splitlines()[-1:]
        how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        raise _Failure(f"{name} {how}" + "".join(f": {line[:200]}" for line in last_words), status, output)
    return output


def _find(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path=_SMI_FOLDERS)


def _nvidia_smi(smi: str, deadline: float, result: dict[str, Any]) -> None:
    try:
        report = _run("nvidia-smi", [smi, "-q", "-x"], deadline)
    except _Failure as failure:
        if failure.status != _CORRUPT_INFOROM or "</nvidia_smi_log>" not in failure.output:
            raise
        report = failure.output
        result["warnings"].append("nvidia-smi exited with status 14: the infoROM of a GPU is corrupt")
    result.update(tool="nvidia-smi", report=report)
    if "</nvidia_smi_log>" in report:
        optional = [["topo", "-m"], *([["-L"]] if "<mig_device>" in report else [])]
        for arguments in optional:
            name = " ".join(["nvidia-smi", *arguments])
            try:
                result["extras"][name] = _run(name, [smi, *arguments], deadline)
            except _Failure as failure:
                result["warnings"].append(f"{failure}, so what it tells is unknown")


def collect(nvml_source: str, smi: str | None, seconds: float, *, nvml_last: bool = False) -> dict[str, Any]:
    """Return the `report` of the first `tool` that works and its `extras`, or else the `failures` of all."""
    deadline = time.monotonic() + seconds
    result: dict[str, Any] = {"tool": None, "report": None, "extras": {}, "warnings": [], "failures": [], **_hardware()}
    smi = smi or os.environ.get(SMI_VARIABLE)
    if smi:
        tools = {"nvidia-smi": str(Path(smi, "nvidia-smi") if Path(smi).is_dir() else Path(smi).absolute())}
    else:
        found = {name: path for name in ("nvidia-smi", *_AMD_TOOLS) if (path := _find(name))}
        tools = {**found, "NVML": sys.executable} if nvml_last else {"NVML": sys.executable, **found}
    for name, path in tools.items():
        try:
            if name == "nvidia-smi":
                _nvidia_smi(path, deadline, result)
            else:
                arguments = _AMD_TOOLS.get(name, ["-W", "ignore", "-c", nvml_source])
                result.update(tool=name, report=_run(name, [path, *arguments], deadline))
            break
        except _Failure as failure:
            if (name, failure.status) != ("NVML", _NO_LIBRARY):
                result["failures"].append(str(failure))
            if failure.status is None:
                break
    return {**result, "is_wedged": bool(_abandoned)}


def _hardware() -> dict[str, Any]:
    """Return what shows without a driver: GPUs on the PCI bus, and whether any has a device file here."""
    on_bus = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            # AMD's plain display class is left out: that is mostly a processor's own graphics.
            on_bus += kind.startswith({"0x10de": ("0x03",), "0x1002": ("0x0380", "0x12")}.get(vendor, ()))
    return {"on_bus": on_bus, "has_device_files": any(Path("/dev").glob("nvidia[0-9]*"))}
