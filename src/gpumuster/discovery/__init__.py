"""A machine's GPUs, links and health. A probe that fails is never read as no GPUs."""
