"""The console's database and its migrations."""
