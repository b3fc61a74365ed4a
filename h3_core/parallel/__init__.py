"""How one forward is divided among ranks, and how they exchange tensors."""
