"""Values: job specs, hardware, versions and units. Nothing here needs I/O."""
