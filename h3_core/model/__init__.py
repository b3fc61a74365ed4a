"""H3's networks and its packed sequence: maths only."""
