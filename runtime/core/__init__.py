"""From blocks of data to windows and states, with no clock and no I/O. Start at `pipeline`."""
