"""Other people's formats and services: dataset files, model endpoints, sweeps and langfun.

Each imports its library on first use.
"""
