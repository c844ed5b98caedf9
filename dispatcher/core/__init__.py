"""The state machine of jobs, containers, attempts and workers. It does no I/O."""
