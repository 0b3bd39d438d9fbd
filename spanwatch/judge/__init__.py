"""Has a model score recorded runs, in the background. Nothing waits for it, and nothing that it says stops a run."""
