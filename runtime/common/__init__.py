"""Helpers that know nothing of vehicles."""
