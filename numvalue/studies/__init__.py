"""`numvalue compare`: methods × seeds from one file, and a page of their results."""
