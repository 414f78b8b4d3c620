"""`fraudstream run`: starts the roles and keeps them running."""
