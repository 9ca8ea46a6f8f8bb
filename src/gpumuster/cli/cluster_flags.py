"""Flags of the commands that work on a live cluster."""

import argparse

from gpumuster.formats.files import load_topology
from gpumuster.model.cluster import Cluster


def add_address(parser: argparse.ArgumentParser) -> None:
    text = "the Ray cluster (default: RAY_ADDRESS, else the one on this machine)"
    parser.add_argument("--address", metavar="HOST:PORT", help=text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address(parser)
    text = "a cluster file, or Slurm's or Kubernetes' own, with what Ray does not know about its nodes"
    parser.add_argument("--topology", metavar="FILE", help=text)


def topology(arguments: argparse.Namespace) -> Cluster | None:
    """Read before connecting, so that a bad file is told at once."""
    return None if arguments.topology is None else load_topology(arguments.topology)
