"""What a call is. Knows no framework and no backend."""
