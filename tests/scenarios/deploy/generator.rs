//! `vipd manifest`, run as a user runs it.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use super::{generate, manifest_command, objects, read_source, run, source_path};
use crate::lab::*;

pub const AWKWARD: &str = "sh -c 'echo \"$(HOME)\" $$ ${X} 100% \\ # a: b\n- é\u{2028}; x'";

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(' ')
}

fn object(line: &str) -> Value {
    objects(&generate(words(line))).remove(0)
}

#[track_caller]
fn assert_refused(line: &str, cause: &str) {
    let finished = run(&mut manifest_command(words(line)));
    assert_eq!((finished.code, finished.stdout.as_str()), (Some(2), ""), "{line}");
    assert!(finished.stderr.contains(cause), "{line}: {}", finished.stderr);
}

#[test]
fn the_checked_in_manifests_are_what_the_generator_prints() {
    for kind in ["pod", "daemonset", "rbac"] {
        let line = format!("{kind} --vip 192.0.2.100 --control-plane");
        let (file, text) = (format!("deploy/kubernetes/{kind}.yaml"), generate(words(&line)));
        let text = format!("# vipd manifest {line}\n{text}");
        if env::var_os("UPDATE_DOCS").is_some() {
            fs::write(source_path(&file), &text).unwrap();
        }
        assert_eq!(read_source(&file), text, "run this test again with UPDATE_DOCS=1");
    }
}

#[test]
fn the_static_pod_has_two_capabilities_and_writes_nothing() {
    let text = generate(words("pod --vip 192.0.2.100 --control-plane"));
    assert!(!text.contains("super-admin") && !text.contains("hostAliases"), "{text}");
    let spec = &objects(&text)[0]["spec"];
    let container = &spec["containers"][0];
    assert_eq!(
        container["securityContext"]["capabilities"],
        json!({ "drop": ["ALL"], "add": ["NET_ADMIN", "NET_RAW"] })
    );
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    assert!(container["volumeMounts"].as_array().unwrap().iter().all(|mount| mount["readOnly"] == true), "{text}");
}

#[test]
fn a_daemonset_gets_a_token_only_for_a_lease_and_sees_none_of_the_nodes_files() {
    let spec = |line| object(line)["spec"]["template"]["spec"].take();
    let control_plane = spec("daemonset --vip 192.0.2.100 --control-plane");
    assert_eq!((&control_plane["serviceAccountName"], &control_plane["volumes"]), (&json!("vipd"), &Value::Null));
    let plain = spec("daemonset --vip 192.0.2.100");
    assert_eq!((&plain["automountServiceAccountToken"], &plain["affinity"]), (&json!(false), &Value::Null));
}

#[test]
fn a_workers_proxy_has_no_capability_and_writes_only_its_cache() {
    let container = object("pod --local-proxy 7445")["spec"]["containers"][0].take();
    assert_eq!(container["securityContext"]["capabilities"], json!({ "drop": ["ALL"] }));
    let mounts =
        container["volumeMounts"].as_array().unwrap().iter().map(|it| json!([it["mountPath"], it["readOnly"]]));
    let expected =
        json!([["/etc/kubernetes/kubelet.conf", true], ["/var/lib/kubelet/pki", true], ["/var/lib/vipd", false]]);
    assert_eq!(Value::from_iter(mounts), expected);
    let roles = generate(words("rbac --local-proxy 7445"));
    assert!(roles.contains("[endpoints]") && !roles.contains("[nodes]") && !roles.contains("leases"), "{roles}");
    let unit = generate(words("systemd --vip 192.0.2.100 --binary /opt/vipd --state-dir /var/lib/web"));
    assert!(unit.contains("\nExecReload=/opt/vipd reload --pid $MAINPID\n") && unit.contains("\nStateDirectory=web\n"));
    let pod = generate(words("pod --vip 192.0.2.100 --state-dir /var/lib/vipd"));
    assert!(pod.contains("mountPath: /var/lib/vipd, readOnly: false"), "{pod}");
    assert!(generate(words("systemd --local-proxy 7445")).contains("\nStateDirectory=vipd\n"));

    for directory in ["/etc/kubernetes", "/etc/kubernetes/manifests", "/etc/rancher", "/var/lib/kubelet"] {
        assert_refused(&format!("daemonset --local-proxy 7445 --local-proxy-cache {directory}"), "has other uses");
    }
    assert_refused("pod --local-proxy 6443 --control-plane", "which the API server needs");
    assert_refused("pod --local-proxy 7445 --local-proxy-seed 127.0.0.1:7445", "the proxy itself");
}

#[test]
fn files_that_only_the_nodes_have_are_mounted_by_their_directories() {
    let pod =
        object("pod --vip 192.0.2.100 --key-file /etc/vipd/a --key-file /etc/vipd/old/b --kubeconfig /etc/vip.conf");
    let paths: Vec<_> = pod["spec"]["volumes"].as_array().unwrap().iter().map(|volume| &volume["hostPath"]).collect();
    let file = json!({ "path": "/etc/vip.conf", "type": "File" });
    assert_eq!(paths, [&file, &json!({ "path": "/etc/vipd", "type": "DirectoryOrCreate" })]);
}

#[test]
fn bgp_passwords_are_mounted_too_and_sessions_may_wait_for_annotations() {
    let peers = "--bgp-peer 192.0.2.1:65001+password-file=/etc/one/password+multihop --bgp-peer 192.0.2.2:65001";
    let pod =
        generate(words(&format!("pod --vip 203.0.113.1 --bgp-as 65000 {peers} --bgp-password-file /etc/two/password")));
    assert!(pod.contains("mountPath: /etc/one,") && pod.contains("mountPath: /etc/two,"), "{pod}");
    let pod = generate(words("pod --address 203.0.113.1 --interface lo --controlplane --bgp --annotations a.example"));
    assert!(pod.contains("--annotations=a.example") && pod.contains("mountPath: /etc/kubernetes,"), "{pod}");
}

#[test]
fn a_file_of_settings_brings_its_mounts_and_leases_but_not_its_secrets() {
    let [settings, secrets] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (config, key) = (settings.path().join("vipd.yaml"), secrets.path().join("key"));
    fs::write(&key, "hush".repeat(8)).unwrap();
    let groups = "[{vip: 192.0.2.100, control-plane: true}, {vip: 192.0.2.101, lease: web/front}]";
    fs::write(&config, format!("key-file: {}\ngroups: {groups}", key.display())).unwrap();

    let print = |kind| generate([kind, "--config", config.to_str().unwrap()]);
    let pod = print("pod");
    for directory in [settings.path(), secrets.path(), "/etc/kubernetes".as_ref()] {
        assert!(pod.contains(&format!("mountPath: {},", directory.display())), "{pod}");
    }
    assert!(!pod.contains("hush") && !print("systemd").contains("hush"));
    let roles = objects(&print("rbac")).into_iter().filter(|object| object["kind"] == "Role");
    let leases: Vec<_> =
        roles.map(|role| json!([role["metadata"]["namespace"], role["rules"][1]["resourceNames"]])).collect();
    assert_eq!(leases, [json!(["kube-system", ["plndr-cp-lock"]]), json!(["web", ["front"]])]);
}

#[test]
fn variables_become_flags_and_a_flag_wins() {
    let mut command = manifest_command(words("pod --priority 7"));
    command.envs([("VIPD_VIP", "192.0.2.100,2001:db8::64"), ("VIPD_PRIORITY", "9"), ("HOME", "/root")]);
    let pod = objects(&run(&mut command).expect_success()).remove(0);
    assert_eq!(
        pod["spec"]["containers"][0]["args"],
        json!(["run", "--vip=192.0.2.100", "--vip=2001:db8::64", "--priority=7"])
    );
}

#[test]
fn a_users_text_stays_one_argument_in_a_pod() {
    let pod =
        objects(&generate(["pod", "--vip=192.0.2.100", "--instance=no", "--namespace=010", "--on-change", AWKWARD]));
    assert_eq!(pod[0]["spec"]["containers"][0]["args"][2], format!("--on-change={}", AWKWARD.replace('$', "$$")));
    assert_eq!((&pod[0]["metadata"]["name"], &pod[0]["metadata"]["namespace"]), (&json!("no"), &json!("010")));
}

#[test]
fn a_users_text_stays_one_argument_in_a_unit() {
    let directory = tempfile::tempdir().unwrap();
    let unit = directory.path().join("vipd.service");
    fs::write(&unit, generate(["systemd", "--binary=/bin/true", "--vip=192.0.2.100", "--on-change", AWKWARD])).unwrap();
    // At this level it prints what it parsed, quoted for a shell. `$$` becomes `$` only when the command starts.
    let mut verify = Command::new("systemd-analyze");
    let dump = run(verify.env("SYSTEMD_LOG_LEVEL", "debug").args(["verify", "--man=no"]).arg(&unit)).expect_success();
    let parsed = dump.lines().find_map(|line| line.trim().strip_prefix("Command Line: /bin/true ")).expect(&dump);
    let expected = "run --vip=192.0.2.100 \"--on-change=sh -c 'echo \\\"\\$\\$(HOME)\\\" \\$\\$\\$\\$ \\$\\${X} 100% \\\\ # a: b\\n- é\u{2028}; x'\"";
    assert_eq!(parsed, expected);
}

#[test]
fn a_unit_runs_as_root_only_to_read_a_kubeconfig() {
    let users = |line| {
        let unit = generate(words(line));
        assert!(unit.contains("\nCapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_NET_BIND_SERVICE\n"), "{unit}");
        unit.lines().filter(|line| line.contains("User=")).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(users("systemd --vip 192.0.2.100"), "User=vipd DynamicUser=yes");
    assert_eq!(users("systemd --vip 192.0.2.100 --control-plane"), "User=root");
}

#[test]
fn a_unit_can_read_the_files_that_it_is_given_in_a_home_directory() {
    let unit = |flag| generate(["systemd", "--vip=192.0.2.100", flag]);
    assert!(unit("--key-file=/etc/vipd/key").contains("\nProtectHome=yes\n"));
    for (flag, is_another_users) in [("--key-file=/root/key", false), ("--kubeconfig=/home/me/.kube/config", true)] {
        let unit = unit(flag);
        assert!(unit.contains("\nUser=root\n") && unit.contains("\nProtectHome=read-only\n"), "{unit}");
        assert_eq!(unit.contains("CAP_DAC_READ_SEARCH"), is_another_users);
    }
}

#[test]
fn the_units_for_commands_with_a_user_get_the_daemons_settings() {
    let directory = tempfile::tempdir().unwrap();
    let flags = "--binary=/bin/true --vip=192.0.2.100 --on-holder=true --script-user=root";
    let units = ["vipd.service", "vipd-scripts.service", "vipd-scripts.socket"].map(|name| {
        let file = directory.path().join(name);
        fs::write(&file, generate(words(&format!("systemd --unit {name} {flags}")))).unwrap();
        file
    });
    let service = fs::read_to_string(&units[1]).unwrap();
    assert!(service.contains("\nExecStart=/bin/true scripts --vip=192.0.2.100 --on-holder=true --script-user=root\n"));
    run(Command::new("systemd-analyze").args(["verify", "--man=no"]).args(units)).expect_success();
}

#[test]
fn a_mistake_exits_2_and_prints_no_manifest() {
    assert_refused("pod", "no VIP is given");
    assert_refused("systemd --vip 192.0.2.300", "Write an IP address");
    assert_refused("rbac --lease nameless", "NAMESPACE/NAME");
    assert_refused("pod --vip 192.0.2.100 --key-file key", "whole path");
    assert_refused("pod --vip 192.0.2.100 --key-file /etc/vipd/../key", "without `..`");
    assert_refused("pod --vip 192.0.2.100 --image vipd:", "a name and a tag");
    assert_refused("pod --vip 192.0.2.100 --namespace Kube", "lower-case");
    assert_refused("pod --vip 192.0.2.100 --check https://me:hush@192.0.2.1/", "cannot hold a user or a password");
    assert_refused("daemonset --vip 192.0.2.100 --node-name a", "the same --node-name");
    assert_refused("systemd --vip 192.0.2.100 --binary vipd", "whole path");
}

fn as_kube_vip(line: &str) -> Command {
    let mut command = manifest_command(words(line));
    command.arg0("/kube-vip");
    command
}

#[test]
fn kube_vips_line_for_a_static_pod_gives_a_pod_that_manager_accepts() {
    let line =
        "pod --interface eth0 --address 192.0.2.100 --controlplane --arp --leaderElection --image a.example/vipd";
    let text = run(as_kube_vip(line).envs([("vip_leaseduration", "20"), ("HOME", "/root")])).expect_success();
    let pod = objects(&text).remove(0);
    let container = &pod["spec"]["containers"][0];
    assert_eq!([&pod["metadata"]["name"], &container["name"]], ["kube-vip"; 2]);
    assert_eq!(container["image"], concat!("a.example/vipd:", env!("CARGO_PKG_VERSION")));
    assert_eq!(pod["spec"]["volumes"][0]["hostPath"]["path"], "/etc/kubernetes");
    assert!(!text.contains("/root"), "{text}");

    let mut manager = Command::new(vipd_path());
    manager.env_clear().args(["manager", "--dry-run"]);
    manager.args(container["args"].as_array().unwrap()[1..].iter().map(|flag| flag.as_str().unwrap()));
    for variable in container["env"].as_array().unwrap() {
        manager.env(variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap_or("from-the-node"));
    }
    let settings = objects(&run(&mut manager).expect_success()).remove(0);
    let found = ["vip", "interface", "lease-duration", "node-name"].map(|key| &settings[key]);
    assert_eq!(json!(found), json!([["192.0.2.100"], "eth0", "20s", "from-the-node"]));
}

#[test]
fn kube_vips_line_for_a_daemonset_keeps_its_name_selector_and_account() {
    let line = "daemonset --vip 192.0.2.100 --inCluster --taint --controlplane --arp --leaderElection";
    let set = object(line);
    assert_eq!(set["metadata"]["name"], "kube-vip-ds");
    assert_eq!(set["spec"]["selector"], json!({ "matchLabels": { "app.kubernetes.io/name": "kube-vip-ds" } }));
    let spec = &set["spec"]["template"]["spec"];
    assert_eq!((&spec["serviceAccountName"], &spec["volumes"]), (&json!("kube-vip"), &Value::Null));
    let terms = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let labels = [0, 1].map(|number| &terms["nodeSelectorTerms"][number]["matchExpressions"][0]["key"]);
    assert_eq!(labels, ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"]);
    assert_ne!(object(&line.replace("--taint", "--taint=false")), set);
    assert_refused(&format!("{line} --nodeName a"), "the same --nodeName");
}

#[test]
fn kube_vips_line_keeps_every_bgp_peer() {
    let both = ["192.0.2.1:65001", "192.0.2.2:65002"];
    for (flags, peers) in [
        ("--bgppeers 192.0.2.1:65001 --bgppeers 192.0.2.2:65002", &both[..]),
        ("--bgppeers=192.0.2.1:65001 --peerAddress=192.0.2.2 --peerAS=65002", &both),
        ("--peerAddress 192.0.2.1 --peerAS 65001", &both[..1]),
    ] {
        let pod = object(&format!("pod --address 203.0.113.1 --controlplane --bgp {flags}"));
        let mut manager = Command::new(vipd_path());
        let arguments = pod["spec"]["containers"][0]["args"].as_array().unwrap();
        manager.env_clear().args(arguments.iter().map(|word| word.as_str().unwrap())).arg("--dry-run");
        assert_eq!(objects(&run(&mut manager).expect_success())[0]["bgp-peer"], json!(peers), "{flags}");
    }
}

#[test]
fn kube_vips_flags_may_come_first_and_its_kubeadm_commands_give_the_static_pod() {
    let print = |line: &str| run(Command::new(vipd_path()).arg0("/kube-vip").env_clear().args(words(line)));
    let flags = "--interface pod --address 192.0.2.100 --controlplane --arp";
    let pod = generate(words(&format!("pod {flags}")));
    for line in ["FLAGS manifest pod", "manifest FLAGS pod", "kubeadm init FLAGS", "kubeadm join FLAGS"] {
        assert_eq!(print(&line.replace("FLAGS", flags)).expect_success(), pod, "{line}");
    }
}

#[test]
fn the_flags_decide_whose_command_line_it_is_and_then_the_programs_name() {
    let native = "pod --vip 192.0.2.100 --control-plane";
    assert_eq!(run(&mut as_kube_vip(native)).expect_success(), generate(words(native)));
    let mut shared = as_kube_vip("pod --vip 192.0.2.100");
    let text = run(shared.envs([("cp_enable", "true"), ("vip_arp", "true")])).expect_success();
    assert_eq!(objects(&text)[0]["spec"]["containers"][0]["args"], json!(["manager", "--vip=192.0.2.100"]));
}

#[test]
fn kube_vips_line_is_refused_with_a_password_or_a_feature_that_vipd_lacks() {
    let line = "pod --address 192.0.2.100 --controlplane --arp";
    for password in ["--peerPass hush", "--bgppeers=192.0.2.1:65000::false,[2001:db8::1]:65000:hush"] {
        let finished = run(&mut as_kube_vip(&format!("{line} {password}")));
        assert!(finished.code == Some(2) && finished.stderr.contains("holds a password"), "{finished:?}");
        assert!(!format!("{finished:?}").contains("hush"), "{finished:?}");
    }
    generate(words(&format!("{line} --bgppeers [2001:db8::1]:65000::false")));
    assert_refused(&format!("{line} --mirrorDestInterface eth1"), "mirroring");
    assert_refused(&format!("{line} --leaderElecton"), "Did you mean --leaderElection?");
    assert_refused("rbac --role", "vipd manifest rbac --instance kube-vip");
}

mod on_kubernetes {
    use super::*;
    use crate::deploy::chart;

    #[test]
    fn a_real_api_server_accepts_every_manifest() {
        let cluster = Lab::with_nodes(["a"]).cluster();
        cluster.start_api(&cluster.lab.node("a"));
        // A controller makes this one in a whole cluster.
        let account = json!({ "metadata": { "name": "default" } });
        cluster.insist("POST", "/api/v1/namespaces/kube-system/serviceaccounts", &account);
        let kubeconfig = cluster.write_kubeconfig("admin.conf", "admin", cluster.lab.router().address());

        let checked_in =
            ["pod", "daemonset", "rbac"].map(|kind| read_source(&format!("deploy/kubernetes/{kind}.yaml")));
        let flags = ["--vip=2001:db8::64", "--instance=no", "--key-file=/srv/a b/key", "--on-change", AWKWARD];
        let awkward = ["pod", "daemonset", "rbac"].map(|kind| generate([kind].into_iter().chain(flags)));
        let chart = chart::template("vipd", "kube-system", &chart::every_value()).expect_success();
        let kube_vip = generate(words("daemonset --address 192.0.2.100 --inCluster --taint --controlplane --arp"));
        for manifest in checked_in.iter().chain(&awkward).chain([&chart, &kube_vip]) {
            let mut kubectl = cluster.lab.client().command(kubernetes_program("kubectl"));
            kubectl.env("HOME", cluster.lab.path("home")).args([
                "--kubeconfig",
                &kubeconfig,
                "--tls-server-name=kubernetes",
            ]);
            kubectl.arg(format!("--server=https://{}:{API_PORT}", cluster.lab.node("a").address()));
            kubectl.args(["create", "--dry-run=server", "--validate=strict", "--filename"]);
            let finished = cluster.lab.client().run(kubectl.arg(cluster.lab.write("manifest.yaml", manifest)));
            // Like kube-vip's own, its manifest also selects Nodes by the deprecated label.
            let is_expected = |line: &str| *manifest == kube_vip && line.contains("node-role.kubernetes.io/master");
            assert!(finished.succeeded() && finished.stderr.lines().all(is_expected), "{finished:?}");
        }
    }
}

#[test]
fn an_installation_for_one_namespace_may_list_namespaces_only_if_a_pool_may_select_them() {
    for (pools, may_list) in [("--config-map a/b", true), ("--pool 192.0.2.64/27", false)] {
        let roles = objects(&generate(words(&format!("rbac --services --services-namespace a {pools}"))));
        let binding = roles.iter().find(|object| object["kind"] == "ClusterRoleBinding").unwrap();
        let role = roles.iter().find(|object| object["metadata"]["name"] == binding["roleRef"]["name"]).unwrap();
        assert_eq!(role["rules"].to_string().contains("namespaces"), may_list, "{pools}");
    }
}
