"""The command line. Client commands import none of the daemon's libraries."""
