"""One request, from its arguments to its frames. It runs in the caller, and has the workers compute."""
