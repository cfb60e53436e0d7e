"""The tick's line in a crontab, and the move of the other lines into jobs and back."""
