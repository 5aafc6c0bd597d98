"""The public functions. Each imports its heavy libraries only when it is called."""
