"""From a file of conversations to interactions and ratings in the store."""
