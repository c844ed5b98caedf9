"""The ways to run a step, and the images that they need."""
