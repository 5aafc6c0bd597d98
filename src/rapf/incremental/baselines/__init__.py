"""Other people's methods, a file each, and the numerical routines that only they need."""
