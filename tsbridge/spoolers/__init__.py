"""ts and Slurm, behind one protocol."""
