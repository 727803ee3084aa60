"""The HTTP API: chat, feedback and admin."""
