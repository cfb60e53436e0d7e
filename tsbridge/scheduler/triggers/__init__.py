"""Due times, files and the successes of other jobs become runs."""
