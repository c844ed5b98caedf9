"""Jobs' data and images: the stores that hold them, and all that the daemon does with those."""
