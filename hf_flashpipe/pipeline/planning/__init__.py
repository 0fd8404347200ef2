"""Chooses the cut before a run, and the micro-batches and recomputation for each batch."""
