"""The flight recorder: it holds each run's content, and gives out, masked, only that of runs that are flagged."""
