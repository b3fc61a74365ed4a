"""Skipping blocks in some steps. The caller holds the settings, and each worker the cached states."""
