"""Formats whose samples are rows: lines of text, JSON objects and the rows of Parquet files."""
