"""A streaming structural-health monitor for spin rigs."""
