"""Sparse attention patterns and their kernels."""
