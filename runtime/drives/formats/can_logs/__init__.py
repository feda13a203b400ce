"""Logs of CAN frames. `readers` lists the formats."""
