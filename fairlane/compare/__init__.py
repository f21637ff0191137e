"""`fairlane compare`: what a candidate configuration changes, on the operator's own requests."""
