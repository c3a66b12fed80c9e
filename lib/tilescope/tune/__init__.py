"""The tuner: ranks every schedule in simulation, measures the promising ones, and exports the winner."""
