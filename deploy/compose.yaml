# The server or a site of docs/deployment.md in a container. It passes `docker compose config`,
# but has not been run. A site with a GPU also needs the line `gpus: all`.
#
# At the server, in this folder:
#
#   docker compose run --rm server server init server --host fl.example.org
#   docker compose up -d server
#   docker compose cp server:/home/fedquad/server/invitation .
#   docker compose exec -T server fedquad server admit server /dev/stdin < north.pub
#   docker compose exec server fedquad server train server rounds=20 output=runs/first
#
# At a site, with `export DATA=/srv/images`, which user id 1000 must be able to read:
#
#   docker compose run --rm -T site site init site --name north --data /images \
#       --invitation /dev/stdin < invitation
#   docker compose up -d site
#   docker compose cp site:/home/fedquad/site/north.pub .

name: fedquad

x-fedquad: &fedquad
  image: fedquad
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  stop_grace_period: 20s

services:
  server:
    <<: *fedquad
    profiles: [server]
    command: [server, start, server]
    ports: ["8443:8443"]
    volumes:
      - server:/home/fedquad

  site:
    <<: *fedquad
    profiles: [site]
    command: [site, start, site]
    volumes:
      - site:/home/fedquad
      - ${DATA:-/srv/images}:/images:ro

volumes:
  server:
  site:
