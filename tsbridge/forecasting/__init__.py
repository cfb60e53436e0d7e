"""Estimates what will run when, for `next` and the page. Begin with `forecast`."""
