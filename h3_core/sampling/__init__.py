"""The sampling loop, which runs in the caller: schedules, noise and samplers."""
