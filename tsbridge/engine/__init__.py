"""Joins the store to the spool. `advance` is the way in; its docstring gives the order of a round."""
