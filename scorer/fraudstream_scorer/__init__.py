"""The scorer service: it turns features into scores, decisions and alert reasons."""
