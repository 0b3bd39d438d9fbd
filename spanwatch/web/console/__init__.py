"""The console: pages rendered on the server, and one file to share. Its routes are in `pages`."""
