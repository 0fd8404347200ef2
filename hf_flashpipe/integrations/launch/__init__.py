"""Runs a script that was written for DDP, and never names flashpipe, on a pipeline."""
