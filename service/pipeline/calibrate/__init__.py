"""Stage 2: the segments are calibrated, corrected and measured."""
