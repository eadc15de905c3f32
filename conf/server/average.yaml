# FedAvg: the new model is the average, weighted by image count.
name: average
