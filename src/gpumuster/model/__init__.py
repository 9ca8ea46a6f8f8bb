"""Gangs, clusters and plans as frozen, validated values."""
