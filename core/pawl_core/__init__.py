"""Records, config, the store and the version registry."""
