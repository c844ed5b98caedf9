"""What the machine has of GPUs, whether they are sound, and who uses them."""
