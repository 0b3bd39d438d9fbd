"""Folds steps into runs and calls the detectors. It is synchronous, does no I/O, and is handed its clock."""
