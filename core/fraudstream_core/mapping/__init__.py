"""Maps a bank's fields and formats to a transaction's, for files and topics alike.

`layouts` finds each field's column by name. The other modules parse one kind of cell each, a column at a time.
`records` applies them to a topic's records, and the producer's `files` package to a file.
"""
