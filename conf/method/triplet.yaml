# The triplet loss, with no head.
name: triplet
m1: 1.0
distance: euclidean
terms:
  triplet:
    type: Triplet
    margin: ${method.m1}
    distance: ${method.distance}
