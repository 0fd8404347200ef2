"""A transformers model's weights: loading, quantizing, adapting and saving them, a stage at a time."""
