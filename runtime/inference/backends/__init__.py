"""What executes a bundle's graphs. `selection` lists the back ends."""
