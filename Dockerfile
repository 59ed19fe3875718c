# docker build --target cpu --tag gluon-mp .
# docker build --target gpu --tag gluon-mp:gpu .
ARG DEBIAN_FRONTEND=noninteractive

FROM ubuntu:22.04 AS wheel
ARG DEBIAN_FRONTEND
RUN apt-get update && apt-get install -y --no-install-recommends g++ make python3-venv
WORKDIR /source
COPY . .
RUN make wheel

FROM nvidia/cuda:11.8.0-cudnn8-runtime-ubuntu22.04 AS gpu
ARG DEBIAN_FRONTEND
RUN --mount=from=wheel,source=/source,target=/source /source/tools/install_image.sh cu112
ENV HF_HOME=/work/.cache/huggingface MPLCONFIGDIR=/tmp/matplotlib
WORKDIR /work
ENTRYPOINT ["gluon-mp"]

FROM ubuntu:22.04 AS cpu
ARG DEBIAN_FRONTEND
RUN --mount=from=wheel,source=/source,target=/source /source/tools/install_image.sh cpu
ENV HF_HOME=/work/.cache/huggingface MPLCONFIGDIR=/tmp/matplotlib
WORKDIR /work
ENTRYPOINT ["gluon-mp"]
