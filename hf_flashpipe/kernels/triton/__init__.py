"""The Triton kernels and their launchers. Only these modules and the tile sweep need triton."""
