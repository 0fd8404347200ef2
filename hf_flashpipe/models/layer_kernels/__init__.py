"""What may replace a layer's own forward: kernels from the hub, and Liger's."""
