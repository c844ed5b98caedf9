"""Commands that someone runs by hand, in an attempt or on the worker itself."""
