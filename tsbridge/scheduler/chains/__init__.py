"""Moves running chains on. `tsbridge.chains` decides, and these read and write the rows."""
