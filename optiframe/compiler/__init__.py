"""Element-wise arithmetic, recorded by running it on symbols. It knows no framework or chain."""
