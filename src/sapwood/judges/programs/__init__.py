"""The `code` judge: finding the program in a reply, reading a row's tests, and running one against the other."""
