"""The statistics that tell when something measured across runs has got worse, and why."""
