"""The JSON API, for people's own programs, the commands and the console's buttons."""
