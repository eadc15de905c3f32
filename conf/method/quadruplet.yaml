# The quadruplet loss of Chen et al., with no head.
name: quadruplet
m1: 1.0
m2: 0.5
distance: squared
terms:
  quadruplet:
    type: Quadruplet
    m1: ${method.m1}
    m2: ${method.m2}
    distance: ${method.distance}
