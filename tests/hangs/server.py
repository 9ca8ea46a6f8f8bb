"""A RAS server on loopback that answers from a script."""

import contextlib
import itertools
import socket
import threading


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def bound_beside(port):
    """Listen on the same port at another loopback address, which looks like a second job and takes no query."""
    return socket.create_server(("127.0.0.2", port))


def modern(*reports):
    """Return the answers of NCCL 2.31 and later, which gives these reports in turn."""
    coming = itertools.chain(reports, itertools.repeat(reports[-1]))

    def answer(command):
        if command == "STATUS":
            return next(coming), True
        return "SERVER PROTOCOL 2\n" if command.startswith("CLIENT") else "OK\n", False

    return answer


class Server:
    """`answer` maps a command to its reply and whether to close. The first `frozen` connections get nothing."""

    def __init__(self, answer, *, port=0, frozen=0, piece=1 << 20):
        self.commands = []
        self.connections = 0
        self._answer, self._frozen, self._piece = answer, frozen, piece
        self._socket = socket.create_server(("127.0.0.1", port))
        self.port = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    @property
    def queries(self):
        return [command for command in self.commands if command.endswith("STATUS")]

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection = self._socket.accept()[0]
                self.connections += 1
                is_frozen = self.connections <= self._frozen
                threading.Thread(target=self._serve, args=(connection, is_frozen), daemon=True).start()

    def _serve(self, connection, is_frozen):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), connection, connection.makefile() as lines:
            for line in lines:
                if is_frozen:
                    continue
                self.commands.append(line.strip())
                reply, closes = self._answer(line.strip())
                data = reply.encode()
                for start in range(0, len(data), self._piece):
                    connection.sendall(data[start : start + self._piece])
                if closes:
                    return
