"""Answers to an operator's questions: is it learning, why not, and what should be rated next."""
