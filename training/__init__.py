"""Training the demo model with diffusers' modules. `python -m training` runs it, and docs/demo.md describes it."""
