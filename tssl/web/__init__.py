"""`tssl serve` offers a page and a JSON API over an index."""
