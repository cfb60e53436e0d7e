"""Connects to SQLite, PostgreSQL or MariaDB, and makes or upgrades the tables there."""
