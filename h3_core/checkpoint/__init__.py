"""Opens a whole H3 on disk and checks it from its headers. This runs in the caller; workers reuse only the audit."""
