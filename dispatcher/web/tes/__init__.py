"""GA4GH TES 1.1, over ordinary jobs."""
