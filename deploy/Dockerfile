# One image for the server and for a site. It is untested. From the root of the checkout:
#
#   docker build -f deploy/Dockerfile -t fedquad .

FROM python:3.12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /tmp/fedquad/
COPY conf /tmp/fedquad/conf
COPY fedquad_flwr /tmp/fedquad/fedquad_flwr
RUN pip install --no-cache-dir /tmp/fedquad && rm -rf /tmp/fedquad

# The home holds the keys, the runs and the caches, so keep it in a volume.
RUN useradd --uid 1000 --create-home fedquad
USER fedquad
WORKDIR /home/fedquad
ENTRYPOINT ["fedquad"]
