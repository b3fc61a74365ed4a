"""The video VAE's two networks, each over one tile: a causal convolutional encoder and a transformer decoder."""
