"""The routes for clients. Each translates one API to and from `inference`."""
