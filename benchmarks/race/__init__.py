"""The parts of `benchmarks/finetune.py`: one job, and the ways to run it."""
