"""Readers for the logs that other programs write."""
