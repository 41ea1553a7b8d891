"""Records element-wise arithmetic by running it on symbols. It knows no framework and no stage."""
