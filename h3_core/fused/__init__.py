"""The work between a block's matrix products: plain in `plain.py`, and in one pass where a device has the kernel."""
