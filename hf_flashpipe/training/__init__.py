"""The side that faces accelerate and the Trainer: plugin, accelerator, trainer and recipes."""
