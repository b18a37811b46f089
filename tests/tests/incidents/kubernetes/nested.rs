//! As in kind, where each node is a container and all share one kernel.

mod guest {
    use dnsdrop_tests::{Lab, Trace, binary};
    use serde_json::json;

    const DROP_DNS: &str =
        "table ip wall { chain out { type filter hook output priority 0; udp dport 53 drop; }; }";

    #[test]
    #[ignore = "needs a guest"]
    fn a_tracer_on_a_nested_node_keeps_to_that_node() {
        let lab = Lab::new();
        let [node, other_node] = ["node", "other"].map(|name| lab.host(name));
        node.nft(DROP_DNS);
        other_node.nft(DROP_DNS);
        let go = lab.path("go");

        // The node's pod starts after the tracer, and asks until the trace ends.
        let pod = format!(
            "ip link set lo up; nft \"{DROP_DNS}\"; while :; do dig +tries=1 @127.0.0.1 pod.test || sleep 1; done"
        );
        let init = format!(
            "mount -t tmpfs tmpfs /run
             (until [ -e {} ]; do sleep 1; done; exec unshare --net sh -c '{pod}') >/dev/null 2>&1 &
             exec {} trace -o json",
            go.display(),
            binary().display()
        );
        let mut unshare = node.command("unshare");
        unshare.args([
            "--pid",
            "--cgroup",
            "--mount-proc",
            "--kill-child",
            "sh",
            "-c",
            &init,
        ]);
        let mut trace = Trace::start(&mut unshare);

        other_node.dig("127.0.0.1", "other.test");
        node.dig("127.0.0.1", "node.test");
        std::fs::write(go, "").unwrap();
        trace
            .first_failure()
            .assert(json!({"dns": {"name": "node.test"}}));
        let from_pod = trace.wait_for(json!({"dns": {"name": "pod.test"}}));
        let pid = from_pod["process"]["pid"].as_u64().unwrap();
        assert!(pid < 200, "not a pid of the node's namespace: {from_pod:?}");
    }
}
