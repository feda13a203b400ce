"""From a traced model to the checked graphs of a bundle."""
