"""Attention backends: one file each, behind the signature in `kernel.py`. `choice.py` picks among them."""
