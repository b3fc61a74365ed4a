"""From files on disk to tensors under one internal naming, which is that of the official checkpoint."""
