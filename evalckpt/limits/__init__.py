"""Decides when a call may begin: the budget, the rate, a suite's workers, and whether to stop.

Each limit implements `Limit`. A call reserves its estimated cost with all of them, and settles its
real cost when it ends. `reservations` has that interface, and `limiter` puts the limits together.
"""
