"""Monitoring: `health` finds work that is not getting done, and `alerts` tells people."""
