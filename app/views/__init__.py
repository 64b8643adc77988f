"""A file for each page, with a function `show(view)`."""
