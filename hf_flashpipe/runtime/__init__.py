"""Running a schedule. Knows nothing of transformers."""
