"""The side that faces transformers: the attention name, and cutting, loading and saving models."""
