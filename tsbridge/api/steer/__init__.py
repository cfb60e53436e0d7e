"""The calls behind the commands that `tsbridge --help` lists under "Steer"."""
