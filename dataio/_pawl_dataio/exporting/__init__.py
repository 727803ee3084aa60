"""From the store to a dataset, a table or an adapter."""
