"""`tssl serve`: a page and a JSON API over an index."""
