"""Learning from groups of episodes. `recipes.py` composes the methods, and `coach.py` runs them."""
