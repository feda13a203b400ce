"""CAN frames, decoded as a DBC describes them."""
