"""What a task or a scorer is made of: the code that it can reach, and the values that it reads.

Inspection imports nothing of the user's and runs none of their code. It gives hashes and names,
never values. A hash depends on no address, hash seed, Python version or place of the project.
"""
