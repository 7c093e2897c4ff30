"""`Until(best=True)`: a suite's runs work in rounds, and each is dropped once it is beaten.

The decisions depend only on the results in sample order, and never on the sizes of the rounds.
"""
