"""Dense attention kernels, one file for each provider."""
