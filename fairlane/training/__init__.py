"""`fairlane train-draft`: an EAGLE-3 head, trained on text that its model writes for the purpose."""
