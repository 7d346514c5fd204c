"""Stage 1: the user's model becomes float segments that are shown to match it."""
