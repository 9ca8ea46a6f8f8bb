# Needs two whole racks. There is enough free GPU in total, and it still cannot start.
name: too-wide
roles:
  train: {ranks: 8, gpu: 0.6, ranks_per_node: 2, segment: 2, command: python rendezvous.py}
