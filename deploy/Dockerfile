# From the repository's root: docker build -f deploy/Dockerfile -t spanwatch .

# The full image has a compiler, for platforms that lack a dependency's wheel.
FROM python:3.11 AS build
RUN python -m venv /opt/spanwatch
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY spanwatch spanwatch
RUN /opt/spanwatch/bin/pip install --no-cache-dir ".[apprise,msk]"

FROM python:3.11-slim
RUN groupadd --gid 10001 spanwatch \
 && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /data spanwatch \
 && install -d -m 700 -o 10001 -g 10001 /data
COPY --from=build /opt/spanwatch /opt/spanwatch
# A container must listen beyond loopback, so it refuses to start without tokens.
ENV PATH=/opt/spanwatch/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    SPANWATCH_SERVER__HTTP=0.0.0.0:4318 \
    SPANWATCH_SERVER__GRPC=0.0.0.0:4317 \
    SPANWATCH_SERVER__DATA_DIR=/data/spanwatch
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 4317 4318
HEALTHCHECK --interval=10s --start-period=90s \
  CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:4318/readyz', timeout=5)"]
ENTRYPOINT ["spanwatch"]
CMD ["serve"]
