"""Runs schedules on torch.distributed. Knows nothing of transformers."""
