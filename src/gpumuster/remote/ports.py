"""Free ports for the rendezvous of roles."""

import contextlib
import random
import socket

# Above Ray's worker ports and below Linux's ephemeral ones, so that nothing takes it before rank 0 does.
_PORTS = range(20_000, 30_000)


def free_ports(count: int) -> list[int]:
    found: list[int] = []
    # Not the module's generator: a job that seeds it would get the same port as its twin.
    for port in random.Random().sample(_PORTS, len(_PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            found.append(port)
        if len(found) == count:
            return found
    raise OSError(f"fewer than {count} ports are free from {_PORTS.start} to {_PORTS.stop - 1}")
