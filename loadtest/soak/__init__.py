"""A long run of awkward clients against one Fairlane, and the checks of what it leaves."""
