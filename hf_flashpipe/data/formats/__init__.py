"""Recognises a dataset's format by its columns, and reads its rows."""
