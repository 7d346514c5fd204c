class CalibrationError(Exception):
    """A graph or a cache that cannot be calibrated or read as it is."""
