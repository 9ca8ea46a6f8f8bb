# Two NVLink domains, a node whose domain nobody knows, and a node that is free only in slivers.
version: 1
nodes:
  - {name: "a[1-2]", gpus: 2, topology: {nvlink_domain: rack-a}}
  - {name: b1, gpus: 2, topology: {nvlink_domain: rack-b}}
  - name: b2
    gpus: 2
    topology: {nvlink_domain: rack-b}
    used: [{by: embedder, gpu: {0: 0.6, 1: 0.6}}]
  - {name: c1, gpus: 2}
