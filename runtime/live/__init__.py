"""One live run. Start at `runner`."""
