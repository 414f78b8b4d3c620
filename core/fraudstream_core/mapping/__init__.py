"""Maps a bank's fields to a transaction's, for files and topics alike."""
