"""Job and cluster files."""
