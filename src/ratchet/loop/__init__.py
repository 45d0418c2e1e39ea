"""A run that is being written: the driver, and one file for each stage."""
