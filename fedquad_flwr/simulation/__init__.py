"""Virtual clients: one data set, which the server splits among them and scores on."""
