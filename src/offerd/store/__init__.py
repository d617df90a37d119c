"""Where a daemon keeps what must outlast it."""
