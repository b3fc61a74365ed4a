"""Quantised layers: recognising them in a file, and computing with them in a worker."""
