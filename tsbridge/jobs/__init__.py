"""Definitions of jobs, their schedules, and the jobs file. Nothing here touches the database."""
