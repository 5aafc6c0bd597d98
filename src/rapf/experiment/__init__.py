"""Running a method over a scenario, and what comes of it."""
