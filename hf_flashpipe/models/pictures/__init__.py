"""Pictures in a batch: which tokens each belongs to, and how the first stage merges them."""
