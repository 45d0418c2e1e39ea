"""Users' own data files: reading rows, understanding their columns, and writing results."""
