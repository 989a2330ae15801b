"""Finds the cut of each layer and predicts its cost. A plan decides speed, never results."""
