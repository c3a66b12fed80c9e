"""The museum: each module here lists its EXHIBITS."""
