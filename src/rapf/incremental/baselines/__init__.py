"""Other people's methods, a file each."""
