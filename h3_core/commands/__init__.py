"""The longer commands of `h3-pool`."""
