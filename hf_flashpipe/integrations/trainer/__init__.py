"""transformers' `Trainer` on a pipeline."""
