"""Stage 3: plans are built, and proved where there is a GPU."""
