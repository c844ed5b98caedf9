"""Programs for those who work on the dispatcher. They are not installed with it."""
