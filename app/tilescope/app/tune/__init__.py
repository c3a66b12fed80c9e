"""Shows a tuning: in the terminal, on the Tune page, and as a report."""
