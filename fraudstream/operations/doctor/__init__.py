"""Checks an installation against its servers, and says how to mend each finding. It writes nothing."""
