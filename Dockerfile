# Two images; docs/guides/containers.md describes them.
#   --target builder   compiles kernels, alone or as a Dask worker
#   --target deploy    fetches a release and verifies it; the default

# Any glibc image with `sh`, CA certificates, and Python 3.11 or later with its venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS wheel
ARG PIP_INDEX_URL=""
ARG PIP_CERT=""
ARG PIP_NO_CACHE_DIR=1
COPY pyproject.toml README.md /source/
COPY build_farm /source/build_farm
RUN python3 -m venv /opt/pip \
 && /opt/pip/bin/pip wheel --quiet --no-deps --wheel-dir /wheel /source
# pip stays in this stage, so the deploy image gets none.
RUN python3 -m venv --without-pip /opt/light \
 && /opt/pip/bin/pip --python /opt/light/bin/python install --quiet --no-deps /wheel/*.whl \
 && /opt/pip/bin/pip --python /opt/light/bin/python install --quiet --no-warn-conflicts --only-binary :all: \
      click msgspec zstandard urllib3 boto3 cryptography

FROM ${BASE} AS builder
ARG PIP_INDEX_URL=""
ARG PIP_CERT=""
ARG PIP_NO_CACHE_DIR=1
ARG EXTRAS=dask
# More arguments for pip, such as triton==3.6.0.
ARG PACKAGES=""
COPY --from=wheel /wheel /wheel
RUN python3 -m venv /opt/build-farm \
 && /opt/build-farm/bin/pip install --quiet "$(echo /wheel/*.whl)[${EXTRAS}]" ${PACKAGES} \
 && install -d -o 65532 -g 65532 /project
ENV PATH=/opt/build-farm/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/tmp
USER 65532:65532
WORKDIR /project
CMD ["build-farm", "--help"]

FROM ${BASE} AS deploy
COPY --from=wheel /opt/light /opt/light
COPY deploy/fetch-and-verify /usr/local/bin/
RUN install -d -o 65532 -g 65532 /artifacts \
 && install -d /etc/build-farm/keys
# With no key mounted here, the image fetches nothing.
ENV BUILD_FARM_TRUSTED_KEYS=/etc/build-farm/keys \
    BUILD_FARM_STORE=/artifacts \
    PATH=/opt/light/bin:/usr/local/bin:/usr/bin:/bin
USER 65532:65532
ENTRYPOINT ["fetch-and-verify"]
CMD []
