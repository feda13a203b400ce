"""The audit's second stage: figures over all drives. Start at `merge`."""
