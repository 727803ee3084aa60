"""Practice: reinforcement learning on episodes in environments."""
