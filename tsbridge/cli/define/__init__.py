"""The commands that `tsbridge --help` lists under "Define jobs"."""
