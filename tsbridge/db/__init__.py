"""The record: peewee models, the connection and its migrations."""
