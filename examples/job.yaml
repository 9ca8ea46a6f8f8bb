# Trainers inside one NVLink domain, each sharing its GPU with a rollout worker.
name: grpo
roles:
  train:   {ranks: 4, gpu: 0.6, ranks_per_node: 2, segment: 2, command: python rendezvous.py}
  rollout: {ranks: 4, gpu: 0.3, colocate: train, command: python rendezvous.py}
