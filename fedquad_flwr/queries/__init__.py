"""What the server and its clients exchange: the declarations, and the one function at each end."""
