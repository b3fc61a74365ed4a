"""A block's operations other than attention. The workers run them, with a fused kernel where a device has one."""
