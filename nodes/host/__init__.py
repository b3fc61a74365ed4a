"""What the nodes share about their host, ComfyUI: its files, memory, data formats and routes."""
