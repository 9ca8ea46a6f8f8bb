nodes:
  - {name: "n[1-2]", gpus: 2}
