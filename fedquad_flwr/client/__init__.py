"""A client's side of a round: the local loop, and the threads and streams that it runs on."""
