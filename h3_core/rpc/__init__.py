"""What the caller and the workers share: their requests and replies, and the channel that carries them."""
