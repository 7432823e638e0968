"""One file a mechanism: its public call, and its maths in terms of the two engines."""
