# The data's own sites are the clients.
name: sites
