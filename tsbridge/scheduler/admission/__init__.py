"""Decides which waiting run may start next, and why the others must wait. Begin with `blockers`."""
