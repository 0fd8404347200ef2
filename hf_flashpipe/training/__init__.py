"""accelerate's `Accelerator`, and the trainers of transformers and TRL, on a pipeline."""
