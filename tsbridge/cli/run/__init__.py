"""The commands that `tsbridge --help` lists under "Run"."""
