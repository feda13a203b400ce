"""The live ports. `supervisor` keeps them open."""
