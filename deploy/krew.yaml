# `cargo xtask dist --url URL` fills this in as dist/krew.yaml, with a platform for each tarball.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: dnsdrop
spec:
  version: v$VERSION
  shortDescription: Show where and why DNS fails in a cluster
  description: |
    Traces DNS on every node with eBPF, through the API server, and joins both ends of a lost
    query: which pod asked, where the packet died, and what to change.
  caveats: |
    It runs in the pods of the dnsdrop chart, or else starts temporary pods that amount to root
    on their nodes. Either way the nodes need the dnsdrop image: see `kubectl dnsdrop trace --help`.
  platforms:
    - selector:
        matchLabels: {os: linux, arch: $ARCH}
      uri: $URL/dnsdrop-$VERSION-linux-$ARCH.tar.gz
      sha256: "$SHA256"
      files:
        - {from: "dnsdrop-*/dnsdrop", to: .}
        - {from: "dnsdrop-*/LICENSE-*", to: .}
        - {from: "dnsdrop-*/NOTICES.txt", to: .}
      bin: dnsdrop
