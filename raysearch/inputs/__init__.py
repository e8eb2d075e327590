"""Turns what users have (job files, model configs, run tables) into validated values."""
