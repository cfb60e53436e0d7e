"""Sets a host up and checks it: `init`, `doctor`, and the systemd timer."""
