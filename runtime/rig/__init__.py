"""The configuration: a rig as frozen data, and the reading of its file."""
