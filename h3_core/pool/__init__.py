"""Starting, watching and restarting the worker processes. It runs in the caller, and holds no model code."""
