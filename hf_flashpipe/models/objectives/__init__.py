"""What a language model is trained for, computed on the last stage from chunks of logits."""
