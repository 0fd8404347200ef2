"""The attention kernels other than our Triton ones, and the choice among all of them."""
