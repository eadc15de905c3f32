# Shuffled and dealt out evenly, with a fifth of the training labels wrong.
name: iid
label_noise: 0.2
