"""The audit's third stage: its text and its page."""
