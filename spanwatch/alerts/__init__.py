"""Policy, signals, incidents and their delivery."""
