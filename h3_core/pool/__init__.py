"""The worker pool: one process per device, supervised by the caller."""
