"""How workers exchange tensors: through torch.distributed, or through shared memory."""
