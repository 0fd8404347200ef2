"""Speed and memory, as ratios from one run. Run each as `python -m benchmarks.NAME` from the repository."""
