"""The built-in serial protocols. `protocols` lists them."""
