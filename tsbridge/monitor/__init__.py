"""Who is told what: `health` finds work that is not getting done, and `alerts` decides, words and sends."""
