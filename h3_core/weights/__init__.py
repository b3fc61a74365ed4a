"""From files on disk to layers on a device. The caller reads only headers, and workers read the weights."""
