"""`fairlane tune`: searches for settings in simulation, and checks the best on a real server."""
