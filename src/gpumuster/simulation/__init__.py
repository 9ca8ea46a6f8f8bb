"""Traces, their replay, and the policies that gpumuster's is compared with."""
