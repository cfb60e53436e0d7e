"""The commands that `tsbridge --help` lists under "Steer"."""
