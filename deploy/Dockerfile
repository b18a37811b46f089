# From the top of the tree:
#   cargo xtask dist
#   docker build -f deploy/Dockerfile -t localhost/dnsdrop:0.1.0 dist
FROM scratch
ARG TARGETARCH
COPY linux-${TARGETARCH}/ /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/dnsdrop"]
CMD ["--help"]
