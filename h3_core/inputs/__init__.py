"""Keyframes and references, fitted to the clip. It runs in the caller."""
