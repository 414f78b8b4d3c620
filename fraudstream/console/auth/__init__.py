"""Users, authentication, authorisation and the audit trail."""
