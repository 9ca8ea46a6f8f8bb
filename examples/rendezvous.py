"""Ranks find each other through MASTER_ADDR and add up their numbers, with the standard library alone."""

import os
import socket
import time

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def reach_rank_zero():
    for _ in range(600):
        try:
            return socket.create_connection(master)
        except ConnectionRefusedError:
            time.sleep(0.1)
    raise SystemExit(f"rank 0 never listened on {master}")


if rank == 0:
    with socket.create_server(master) as server:
        peers = [server.accept()[0].makefile("rw") for _ in range(world_size - 1)]
    total = sum(int(peer.readline()) for peer in peers)
    for peer in peers:
        print(total, file=peer, flush=True)
else:
    with reach_rank_zero().makefile("rw") as link:
        print(rank, file=link, flush=True)
        total = int(link.readline())

place = f"{os.environ['MUSTER_NODE']} GPU {os.environ['MUSTER_GPUS']}"
print(f"on {place}: met {world_size} ranks at {master[0]}:{master[1]}, whose numbers add up to {total}")
