"""Drives: folders with a recording or with logs from elsewhere. Start at `drive`."""
