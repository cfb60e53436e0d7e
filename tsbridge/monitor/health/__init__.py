"""Judges by outcomes whether work is getting done. Begin with `verdict`."""
