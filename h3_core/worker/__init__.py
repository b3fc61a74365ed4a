"""The worker process: one for each device. It serves the requests that `rpc` defines."""
