"""The commands that `tsbridge --help` lists under "Look"."""
