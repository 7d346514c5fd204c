"""The Octavo service and its command line."""
