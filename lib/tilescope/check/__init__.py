"""Is a result right? The float64 reference, the tile-by-tile walk, and the verdict."""
