"""Layers as lists of named problems. Nothing here runs or prices them; run/ does."""
