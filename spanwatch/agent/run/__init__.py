"""One run of an agent in this process: its block, its spans, and how a kill stops it."""
