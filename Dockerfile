# Any glibc image with Python 3.11 or later, and its venv module. NVIDIA's libraries need glibc.
ARG BASE=python:3.13-slim
# The image from which nvidia-cdi-hook is taken. With `none`, the driver uses the node's hook, if it has one.
ARG TOOLKIT=nvcr.io/nvidia/k8s/container-toolkit:v1.20.0

FROM ${BASE} AS none
RUN mkdir -p /artifacts/rpm/usr/bin /licenses

FROM ${TOOLKIT} AS toolkit

FROM ${BASE} AS build
WORKDIR /src
COPY requirements/runtime.txt requirements/build.txt ./
# pip and the build backend get an environment of their own, which is left behind.
RUN python3 -m venv /build && python3 -m venv --without-pip /opt/draplugin \
 && /build/bin/pip install --no-cache-dir --no-deps --require-hashes --only-binary :all: -r build.txt \
 && /build/bin/pip --python /opt/draplugin install --no-cache-dir --no-deps --require-hashes --only-binary :all: -r runtime.txt
COPY pyproject.toml README.md ./
COPY draplugin draplugin
RUN /build/bin/pip wheel --no-cache-dir --no-deps --no-build-isolation . \
 && /build/bin/pip --python /opt/draplugin install --no-index --no-deps draplugin-*.whl
ARG TOOLKIT
COPY --from=toolkit /artifacts/rpm/usr/bin/ /toolkit/bin/
COPY --from=toolkit /licenses/ /toolkit/licenses/
RUN [ "${TOOLKIT}" = none ] || { install -D /toolkit/bin/nvidia-cdi-hook /opt/draplugin/libexec/nvidia-cdi-hook \
 && cp -r /toolkit/licenses /opt/draplugin/libexec/nvidia-cdi-hook.licenses; }

FROM ${BASE}
# The root file system is read-only in a pod, so what is not compiled here is compiled again at every start.
RUN python3 -c "import compileall, re, sysconfig; \
compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2, rx=re.compile('/(test|site-packages|idlelib)/'))"
# On NixOS, the node's nvidia-smi names its loader by a path in /nix. The chart mounts the node at /host.
RUN ln -s /host/nix /nix
COPY --from=build /opt/draplugin /opt/draplugin
ENV PATH=/opt/draplugin/bin:/usr/local/bin:/usr/bin:/bin NVIDIA_VISIBLE_DEVICES=void
# glibc would give each of gRPC's threads a heap of its own.
ENV MALLOC_ARENA_MAX=1
ENTRYPOINT ["draplugin"]
CMD ["serve"]
