"""From a link's raw packets to samples."""
