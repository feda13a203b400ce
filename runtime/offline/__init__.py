"""What is done with drives: replay, inspection, labelling and datasets."""
