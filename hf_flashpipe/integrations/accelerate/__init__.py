"""accelerate's `Accelerator` on a pipeline."""
