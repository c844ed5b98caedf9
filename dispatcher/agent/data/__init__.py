"""A job's files and secrets: fetching, placing, caching and uploading them."""
