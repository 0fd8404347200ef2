"""transformers models as stages, and the attention name."""
