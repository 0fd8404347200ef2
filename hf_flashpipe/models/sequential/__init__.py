"""An `nn.Sequential` as stages."""
