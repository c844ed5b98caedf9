"""What the rows are measured with: the daemon as a process, stand-ins for the rest, and load."""
