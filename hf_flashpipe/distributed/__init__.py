"""Ranks, the transfers between them, and their faults."""
