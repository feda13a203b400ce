"""The `limphome` command. Start at `main`."""
