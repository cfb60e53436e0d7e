"""The way from a tick to a recorded result. Begin with `tick` and `cycle`."""
