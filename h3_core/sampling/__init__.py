"""Schedules, noise and samplers. The sampling loop runs in the caller."""
