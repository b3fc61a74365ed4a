"""Films: shots that continue one another, kept as they finish and joined into one file. It runs in the caller."""
