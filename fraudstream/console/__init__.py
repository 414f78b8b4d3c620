"""The console: the analysts' web pages and the HTTP API. `server.py` runs it, and `web/pages` lists the pages."""
