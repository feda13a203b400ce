"""Parts for users' own models and training loops."""
