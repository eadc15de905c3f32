# The data's own sites are the clients.
name: sites
alpha: 0.5
classes_per_client: 2
path: null
