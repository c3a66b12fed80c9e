"""Each view turns a Scene into blocks. The library computes; these only choose words and pictures."""
