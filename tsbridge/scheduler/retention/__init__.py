"""What the tick clears away once an hour."""
