"""The Claude Code hook. Each event starts a new process, so this package loads as little as it can."""
