"""Works out whether work is getting done, and alerts when it is not. Begin with `verdict`."""
