"""SQLite and Postgres behind one interface, and their schema."""
