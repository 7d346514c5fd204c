"""The three stages, and the options, manifest and report that they share."""
