"""Decides when to alert, words the alert, and delivers it."""
