"""Answers questions about runs and jobs, and changes nothing."""
