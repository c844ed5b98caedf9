"""One module per store format version."""
