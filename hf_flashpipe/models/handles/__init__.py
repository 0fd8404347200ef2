"""A transformers model whose parameters are handles, as a launched script gets it."""
