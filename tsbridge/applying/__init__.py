"""Compares new definitions with the stored ones, and stores them. Begin with `loading`."""
