"""`suggest`: the candidate transforms, their columns, and the search among them."""
