"""Makes an experiment's data, then runs, checks and simulates it. The CLI, app and tuner all call this."""
