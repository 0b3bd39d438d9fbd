"""What tools say in each language. The tables are the TOML files here, and README.md explains them."""
