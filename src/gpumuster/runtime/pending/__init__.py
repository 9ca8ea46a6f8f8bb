"""Explaining what waits in a live cluster, whoever submitted it."""

from gpumuster.runtime.pending.group_wait import wait

__all__ = ["wait"]
