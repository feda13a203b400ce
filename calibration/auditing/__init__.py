"""The audit, in three stages: `collect`, `analyse` and `report`. Start at `run`."""
