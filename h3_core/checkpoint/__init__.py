"""A whole H3 on disk, checked from its headers. The caller opens it, and workers use the audit."""
