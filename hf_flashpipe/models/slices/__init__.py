"""What a slice of a document takes from the slices before it."""
