"""Attention kernels, and the patterns of who attends to whom. The workers run them."""
