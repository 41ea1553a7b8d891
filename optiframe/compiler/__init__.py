"""Records arithmetic by running it on symbols, and cuts it into passes. It knows no framework."""
