"""The commands, in the order of `muster --help`."""

from importlib import import_module
from importlib.util import find_spec

_NAMES = ("run", "plan", "why", "status", "snapshot", "hang", "discover", "start", "doctor", "simulate")
COMMANDS = {name: import_module(f"gpumuster.cli.{name}") for name in _NAMES if find_spec(f"gpumuster.cli.{name}")}
