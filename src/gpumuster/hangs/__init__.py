"""Finding the rank behind a hang: readers of evidence, and one diagnosis over all of it."""
