"""tsbridge."""
