"""How one forward is divided among the ranks. The workers run it, and the planner uses its arithmetic."""
