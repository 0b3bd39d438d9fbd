"""What the API, the console and the reports read. Each view takes a snapshot, and returns plain structs."""
