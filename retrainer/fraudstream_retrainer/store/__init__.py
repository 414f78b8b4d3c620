"""What the retrainer keeps on disk: the archive and its journal."""
