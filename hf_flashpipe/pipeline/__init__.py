"""From settings to a running model."""
