//! Bad conditions get one clear line, and the tracer leaves the node as it was.

use std::fs;
use std::process::{Command, Output};

use dnsdrop_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

/// Runs a script in which `$0` is the binary, readable by anyone.
fn run(lab: &Lab, script: &str) -> Output {
    let copy = lab.path("dnsdrop");
    if !copy.exists() {
        Command::new("install")
            .arg(binary())
            .arg(&copy)
            .status()
            .unwrap();
        fs::set_permissions(
            lab.path(""),
            std::os::unix::fs::PermissionsExt::from_mode(0o755),
        )
        .unwrap();
    }
    Command::new("sh")
        .args(["-c", script])
        .arg(copy)
        .env("RUST_BACKTRACE", "1")
        .output()
        .unwrap()
}

#[test]
fn each_obstacle_gets_one_line_with_its_remedy() {
    let lab = Lab::new();
    let own = format!("--netns {}", lab.host("host").netns);
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    for (script, status, words) in [
        (format!("{nobody} $0 trace {own}"), 1, "sudo"),
        (
            format!(
                "unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf; exec $0 trace {own}' $0"
            ),
            1,
            "CONFIG_DEBUG_INFO_BTF",
        ),
        ("$0 trace --netns nowhere".into(), 1, "ip netns"),
        (
            "$0 trace --netns /etc/passwd".into(),
            1,
            "not a network namespace",
        ),
        (
            "$0 trace --netns /proc/self/ns/uts".into(),
            1,
            "not a network namespace",
        ),
        (format!("$0 trace {own} --ip 10.0.0.300"), 2, "--ip"),
        (
            format!("$0 trace {own} --cause firewal"),
            2,
            "dnsdrop explain",
        ),
        (format!("$0 trace {own} --reason NETFLTER"), 2, "NETFLTER"),
        (
            format!("$0 trace {own} --in-pod shop/absent -- true"),
            1,
            "no pod shop/absent",
        ),
        (format!("$0 trace {own} --in-pod shop/web"), 2, "COMMAND"),
        (
            format!("$0 trace {own} -w /nowhere/a.jsonl"),
            1,
            "/nowhere/a.jsonl",
        ),
        ("$0 explain nonsense".into(), 2, "dnsdrop explain"),
    ] {
        let output = run(&lab, &script);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status)
                && said.lines().count() == 1
                && said.contains(words),
            "{script}: {}: {said}",
            output.status
        );
    }
    let absent = run(&lab, &format!("$0 trace {own} -- /no/such/program"));
    assert!(
        absent.status.code() == Some(1)
            && String::from_utf8_lossy(&absent.stderr).contains("cannot run /no/such/program")
    );

    let (able, unable) = (
        run(&lab, "$0 check"),
        run(&lab, &format!("{nobody} $0 check")),
    );
    assert!(
        able.status.success()
            && String::from_utf8_lossy(&able.stdout).contains("yes  DNS in paged packets")
    );
    assert!(
        unable.status.code() == Some(1) && String::from_utf8_lossy(&unable.stdout).contains("sudo")
    );
}

#[test]
fn it_runs_with_the_documented_capabilities() {
    let lab = Lab::new();
    let scene = Scene::new(&lab);
    scene.client.sh("iptables-legacy -A OUTPUT -p udp -j DROP");
    let limited = |capabilities: &str, host: &Host, netns: &str| {
        let mut command = host.command("setpriv");
        command
            .args(["--bounding-set", &format!("-all,{capabilities}")])
            .arg(binary());
        Trace::start(
            command
                .args(["trace", "-o", "json", "--netns", netns, "--host-root"])
                .arg(lab.path("")),
        )
    };
    let mut full = limited(
        "+sys_admin,+net_admin,+sys_ptrace,+syslog",
        &scene.node,
        &scene.client.netns,
    );
    let mut least = limited("+bpf,+perfmon", &scene.node, &scene.client.netns);
    scene.ask();
    let common = json!({"reason": "NETFILTER_DROP", "errno": "EPERM", "pod": {"name": "web-0"}, "process": {"name": "dig"}});
    full.first_failure()
        .assert(common.clone())
        .assert(json!({"cause": "firewall-rule", "location": "nf_hook_slow"}));
    least
        .first_failure()
        .assert(common)
        .assert(json!({"netfilter": null}));
    assert!(
        least
            .stop()
            .stderr
            .contains("cannot name the firewall rule")
    );
}

#[test]
fn kill_9_leaves_no_program_or_map() {
    let lab = Lab::new();
    let trace = lab.trace(&[&lab.host("host")], &[]);
    let infos = fs::read_dir(format!("/proc/{}/fdinfo", trace.process.pid())).unwrap();
    let text: String = infos
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok())
        .collect();
    let held: Vec<_> = text
        .lines()
        .filter_map(|line| line.split_once("_id:\t"))
        .filter(|(kind, _)| ["prog", "map"].contains(kind))
        .collect();
    assert!(held.iter().filter(|(kind, _)| *kind == "prog").count() >= 5);
    let exists = |&(kind, id): &(&str, &str)| {
        Command::new("bpftool")
            .args([kind, "show", "id", id])
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(held.iter().all(exists));
    trace.process.signal(Signal::SIGKILL);
    wait_until("all is gone", || !held.iter().any(exists));
}

#[test]
fn drops_only_attaches_one_hook_and_gives_only_drops() {
    let lab = Lab::new();
    let scene = Scene::new(&lab);
    let mut trace = scene.trace(&["--drops-only", "--probes", "never", "--fail-on-findings"]);
    trace.wait_for(json!({"type": "header", "hooks": ["kfree_skb"]}));
    scene.client.dig(SERVICE, "missing.test");
    scene.client.dig("10.233.64.1", "api.example.test");
    trace.first_failure();
    trace.process.signal(Signal::SIGINT);
    let capture = trace.wait();
    capture
        .only_failure()
        .assert(json!({"cause": "no-listener", "pod": {"name": "web-0"}}));
    assert_eq!(capture.status.code(), Some(3));
}

#[test]
fn explain_knows_every_drop_reason_of_this_kernel() {
    let dump = Command::new("bpftool")
        .args(["btf", "dump", "file", "/sys/kernel/btf/vmlinux"])
        .output()
        .unwrap();
    let dump = String::from_utf8(dump.stdout).unwrap();
    let reasons = dump
        .lines()
        .filter_map(|line| line.strip_prefix("\t'SKB_DROP_REASON_")?.split_once('\''))
        .map(|(name, _)| name);
    let reasons: Vec<_> = reasons
        .filter(|name| *name != "MAX" && !name.starts_with("SUBSYS_"))
        .collect();
    assert!(reasons.len() > 50);
    let explain = |name: &str| {
        Command::new(binary())
            .args(["explain", name])
            .output()
            .unwrap()
    };
    let unknown: Vec<_> = reasons
        .into_iter()
        .filter(|name| !explain(name).status.success())
        .collect();
    assert!(
        unknown.is_empty(),
        "add these to kernel_reasons.txt: {unknown:?}"
    );
    assert!(
        String::from_utf8_lossy(&explain("skb_drop_reason_ip_rpfilter").stdout)
            .contains("reverse-path-filter")
    );
}
