"""Turns files on disk into layers on a device. The caller reads only headers, and workers read the weights."""
