"""Skipping blocks in some steps, with Cache-DiT or Spectrum. The caller holds the settings, and workers the states."""
