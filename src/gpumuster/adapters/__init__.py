"""Placements in the shapes that frameworks consume, a module for each. Importing one imports no framework."""
