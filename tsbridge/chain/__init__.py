"""Chain rules: their language, their evaluation and the proof that they cannot stall. Pure: no database, ts or I/O."""
