"""H3's networks and its packed sequence. The networks run in the workers. Start at `dit.py`."""
