"""Generate: from draws to samples."""
