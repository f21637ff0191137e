# From the repository's root: docker build -f deploy/Dockerfile -t fairlane .
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY fairlane /source/fairlane
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[nixl]" \
    && useradd --uid 1000 --create-home fairlane \
    && install --directory --owner fairlane /data /files /home/fairlane/.cache

USER 1000
ENV FAIRLANE_HOST=0.0.0.0 FAIRLANE_DATA_DIR=/data
# A volume at .cache then keeps Triton's compiled kernels too.
ENV TRITON_CACHE_DIR=/home/fairlane/.cache/triton
# GKE mounts the NVIDIA driver's libraries here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 8000
# http.client ignores http_proxy.
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('FAIRLANE_PORT') or 8000)); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["fairlane"]
CMD ["serve"]
