"""Shows what settings would have done to past runs, and chooses settings from them."""
