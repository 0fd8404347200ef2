"""accelerate, the Trainer, TRL and `flashpipe launch` on a pipeline."""
