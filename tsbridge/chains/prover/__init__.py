"""Proves that a chain's rules cannot stall, and finds rules that look like slips."""
