"""Where a run's predictions go."""
