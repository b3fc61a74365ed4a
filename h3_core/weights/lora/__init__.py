"""LoRA files: matching their keys to layers, and giving each rank its shard of them."""
