"""Which gateways and learners are running."""
