"""Ratings, who gave them, and which have been learned from."""
