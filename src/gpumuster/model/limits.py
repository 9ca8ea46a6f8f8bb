"""Sizes beyond which input is refused at once. Each is far above real use."""

FILE_BYTES = 64 * 1024 * 1024
NESTING = 32
VALUES = 5_000_000  # in one file, with aliases expanded
NODES = 250_000  # also the names in one host list
GPUS = 2_000_000
GPUS_PER_NODE = 256
LEVELS = 16
RANKS = 1_000_000
ROLES = 64
NAME_LENGTH = 253
LOCAL_NODES = 64
