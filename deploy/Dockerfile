# From the repository's root: docker build -f deploy/Dockerfile -t fairlane .
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY fairlane /source/fairlane
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --uid 1000 --create-home fairlane \
    && install --directory --owner fairlane /data /files /home/fairlane/.cache

USER 1000
ENV FAIRLANE_HOST=0.0.0.0 FAIRLANE_DATA_DIR=/data
EXPOSE 8000
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["fairlane"]
CMD ["serve"]
