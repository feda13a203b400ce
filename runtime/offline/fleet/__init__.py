"""Work on many drives: in processes, on a cluster, and from a cache."""
