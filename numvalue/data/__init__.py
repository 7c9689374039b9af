"""Prompts with their completions: NUPA, and the user's own files."""

from numvalue.data import nupa
from numvalue.data.example import Example
from numvalue.data.files import read, read_table
from numvalue.data.tables import write_table

__all__ = ["Example", "nupa", "read", "read_table", "write_table"]
