"""Hands runs to workers on tickets, records their results, and stops them. Begin with `choosing`."""
