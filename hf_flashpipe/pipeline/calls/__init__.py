"""A call of a cut model, from its forward to its backward: in a single pass, or in two around the caller's code."""
