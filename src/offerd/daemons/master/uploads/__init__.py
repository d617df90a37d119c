"""Uploads on a master. `catalog` knows whose each is and when it may go, and `copies` keeps them on every master."""
