FROM python:3.11.13-slim-bookworm

RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[console,methods,postgres,registry]' && rm -rf /source

RUN useradd --create-home --uid 10001 fraudstream && install -d -o fraudstream /data /keys
USER 10001
ENV FRAUDSTREAM_HOME=/data XDG_CONFIG_HOME=/keys NUMBA_CACHE_DIR=/home/fraudstream/.cache/numba
WORKDIR /data
ENTRYPOINT ["fraudstream"]
