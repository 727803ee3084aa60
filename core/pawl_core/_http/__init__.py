"""HTTP plumbing that the gateway and the engine share."""
