"""A comparison as text or as one page of HTML. It imports the rest of `tables`."""
