"""The audit's first stage: one pass over one drive. Start at `drive_pass`."""
