"""Turns the bytes of CSV, JSON, YAML and Parquet files into rows, for datasets and baselines.

No value is converted. A file that is broken or could be read in two ways raises `BadInput`.
"""
